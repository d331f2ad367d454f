package policy

import "slices"

// Preset is a named list of destinations that ships with bulkhead.
type Preset struct {
	Name    string        `json:"name"`
	Entries []Destination `json:"entries"`
}

// presets are sorted by name. Each has the hosts that its tools download from by default, and no others.
var presets = []Preset{
	{"apt", slices.Concat(onPort(80, aptMirrors...), onPort(443, aptMirrors...))},
	{"github", onPort(443,
		"github.com", "api.github.com", "codeload.github.com", "raw.githubusercontent.com",
		"objects.githubusercontent.com", "release-assets.githubusercontent.com", "github-cloud.githubusercontent.com",
	)},
	{"go", onPort(443, "proxy.golang.org", "sum.golang.org", "storage.googleapis.com")},
	{"java", onPort(443,
		"repo.maven.apache.org", "repo1.maven.org",
		"services.gradle.org", "plugins.gradle.org", "plugins-artifacts.gradle.org",
	)},
	{"node", onPort(443, "registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com")},
	{"python", onPort(443, "pypi.org", "files.pythonhosted.org")},
	{"rust", onPort(443, "index.crates.io", "static.crates.io", "static.rust-lang.org")},
}

var aptMirrors = []string{
	"deb.debian.org", "security.debian.org", "archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com",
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
