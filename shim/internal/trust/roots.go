package trust

import (
	"os"
	"path"
	"slices"
	"strings"
)

// systemBundles are where distributions keep their roots.
var systemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt",                // Debian, Alpine, Arch, distroless
	"/etc/pki/tls/certs/ca-bundle.crt",                  // RHEL
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora
	"/etc/ssl/ca-bundle.pem",                            // SUSE
	"/etc/ssl/certs/ca-bundle.crt",                      // Nix
	"/etc/ssl/cert.pem",                                 // OpenSSL's default on Alpine
	"/usr/lib/ssl/cert.pem",                             // OpenSSL's default on Debian
	"/usr/local/ssl/cert.pem",                           // OpenSSL's default when built from source
}

// hostBundles is a variable for tests.
var hostBundles = systemBundles

// systemRoots returns the roots of the image's distribution. An image that has none gets the host's, because the
// variables also replace the roots of whatever is installed later, or has its own compiled in.
func (im *image) systemRoots() []certificate {
	if roots := im.found(systemBundles); len(roots) > 0 {
		return roots
	}
	if roots := im.found([]string{"/etc/ssl/certs"}); len(roots) > 0 {
		return roots
	}
	for _, bundle := range hostBundles {
		data, _ := os.ReadFile(bundle)
		if roots := parsePEM(data); len(roots) > 0 {
			return roots
		}
	}
	return nil
}

// bundledRoots returns the roots that Python's packages and conda bring with them.
func (im *image) bundledRoots() []certificate {
	var bundles []string
	packageDirs := strings.Split(im.env["PYTHONPATH"], ":")
	for _, prefix := range im.prefixes("/usr", "/usr/local", "/opt/conda", "/opt/venv", "~/.local", ".venv", "venv") {
		bundles = append(bundles, prefix+"/ssl/cacert.pem")
		packageDirs = append(packageDirs, im.glob(prefix, "lib/python3*/*-packages")...)
	}
	for _, dir := range packageDirs {
		bundles = append(bundles, dir+"/certifi/cacert.pem", dir+"/pip/_vendor/certifi/cacert.pem")
	}
	return im.found(bundles)
}

// prefixes returns the usual installation prefixes, with those of init's program and of the directories in its PATH.
func (im *image) prefixes(usual ...string) []string {
	const maxPrefixes = 64
	dirs := strings.Split(im.env["PATH"], ":")
	if args := im.init.Args; len(args) > 0 {
		dirs = slices.Insert(dirs, 0, path.Dir(args[0]))
	}

	prefixes := usual
	for _, dir := range dirs {
		prefix, isBin := strings.CutSuffix(path.Clean(dir), "/bin")
		if isBin && prefix != "" && len(prefixes) < maxPrefixes && !slices.Contains(prefixes, prefix) {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}
