package policy

import "slices"

// Preset is a named list of destinations that ships with bulkhead.
type Preset struct {
	Name    string        `json:"name"`
	Entries []Destination `json:"entries"`
}

// presets are sorted by name. Each has the hosts that its tools download from by default. A host that takes uploads
// from anyone is listed only if downloads need it too. docs/policy.md says what each leaves out.
var presets = []Preset{
	{"apt", slices.Concat(onPort(80, aptMirrors...), onPort(443, aptMirrors...))},

	// From GitHub's list for its runners: github/docs, data/reusables/actions/runner-essential-communications.md.
	// That omits the host of raw files, which is the download_url of the REST API's repository contents.
	{"github", onPort(443,
		"github.com",
		"api.github.com",
		"codeload.github.com", // archives
		"raw.githubusercontent.com",
		"release-assets.githubusercontent.com",
		"objects.githubusercontent.com",      // release assets too
		"github-cloud.githubusercontent.com", // Git LFS downloads
	)},

	// From GOROOT/go.env. The module proxy redirects some downloads to Cloud Storage: https://go.dev/issue/52908.
	{"go", onPort(443, "proxy.golang.org", "sum.golang.org", "storage.googleapis.com")},

	// From Maven's super POM (pom-4.0.0.xml in maven-model-builder), and gradle/plugin-portal-requests#170.
	{"java", onPort(443,
		"repo.maven.apache.org",
		"repo1.maven.org",     // Maven Central's other name
		"services.gradle.org", // It redirects the wrapper to a GitHub release, which needs the preset github.
		"plugins.gradle.org",
		"plugins-artifacts.gradle.org",
	)},

	// From config.json in nodejs/corepack, and lib/process-release.js in nodejs/node-gyp.
	{"node", onPort(443,
		"registry.npmjs.org",
		"registry.yarnpkg.com",
		"repo.yarnpkg.com",
		"nodejs.org", // headers, for building native add-ons
	)},

	// From pip's src/pip/_internal/models/index.py, and PYPI_URL in uv's source.
	{"python", onPort(443, "pypi.org", "files.pythonhosted.org")},

	// From CRATES_IO_HTTP_INDEX in Cargo's source, the Rust blog's "crates.io: Download changes" of 2024-03-11, and
	// "Other installation methods" in rustup's user guide.
	{"rust", onPort(443, "index.crates.io", "static.crates.io", "static.rust-lang.org", "sh.rustup.rs")},
}

// aptMirrors are from scripts/.debian-mirror.sh in debuerreotype, which builds Debian's container images, and from
// config/cloud.cfg.tmpl in cloud-init. Both default to plain HTTP.
var aptMirrors = []string{
	"deb.debian.org",
	"security.debian.org", // the default of Debian's installer, in its example preseed file
	"archive.ubuntu.com",
	"security.ubuntu.com",
	"ports.ubuntu.com",
}

func onPort(port uint16, names ...string) []Destination {
	entries := make([]Destination, len(names))
	for i, name := range names {
		entries[i] = Destination{Name: name, Port: port}
	}
	return entries
}

// Presets returns a copy of the lists that network.presets can name, sorted by name.
func Presets() []Preset { return presetsNamed(presetNames()) }

func presetNames() []string { return mapStrings(presets, func(p Preset) string { return p.Name }) }

// presetsNamed returns a copy of each of the named presets, sorted by name.
func presetsNamed(names []string) []Preset {
	var found []Preset
	for _, preset := range presets {
		if slices.Contains(names, preset.Name) {
			found = append(found, Preset{Name: preset.Name, Entries: slices.Clone(preset.Entries)})
		}
	}
	return found
}
