package trust

import (
	"slices"
)

// base is what a variable's clients trust when nothing is configured.
type base int

const (
	// noRoots is for a variable that adds to its client's roots, and does not replace them.
	noRoots base = iota
	systemRoots
	// allRoots are the system's, and those that packages bring with them.
	allRoots
)

// variable is an environment variable that names a PEM file of roots.
type variable struct {
	name string
	base base
	// fallbacks are the variables that its clients read in its absence. The first that is set replaces base.
	fallbacks []string
	// hides has other variables, and settings has configuration files, that some client ignores once this one is set.
	hides    []string
	settings []setting
	// onlyIfUsed is for a client that another variable serves, unless this one or one of its settings is in use.
	onlyIfUsed bool
}

var variables = []variable{
	// OpenSSL, Go, httpx, uv and Ruby. httpx uses certifi in its absence.
	{name: "SSL_CERT_FILE", base: allRoots, hides: []string{"SSL_CERT_DIR"}},
	{name: "CURL_CA_BUNDLE", base: systemRoots, fallbacks: []string{"SSL_CERT_FILE"}, hides: []string{"SSL_CERT_DIR"}},
	{name: "GIT_SSL_CAINFO", base: systemRoots, settings: []setting{gitSetting}},
	// pip and conda are built on requests, which prefers this variable to what its session has been given.
	{
		name: "REQUESTS_CA_BUNDLE", base: allRoots, fallbacks: []string{"CURL_CA_BUNDLE"},
		hides: []string{"PIP_CERT"}, settings: []setting{pipSetting, condaSetting},
	},
	{
		name: "PIP_CERT", base: allRoots, fallbacks: []string{"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"},
		settings: []setting{pipSetting},
	},
	{name: "NODE_EXTRA_CA_CERTS"},
	{name: "DENO_CERT"},
	{name: "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", base: allRoots},
	{name: "CARGO_HTTP_CAINFO", base: systemRoots, hides: []string{"SSL_CERT_FILE"}, settings: []setting{cargoSetting}},

	// With a cafile, npm ignores NODE_EXTRA_CA_CERTS.
	{name: "NPM_CONFIG_CAFILE", base: systemRoots, onlyIfUsed: true},
	{
		name: "npm_config_cafile", base: systemRoots, fallbacks: []string{"NPM_CONFIG_CAFILE"},
		settings: []setting{npmSetting}, onlyIfUsed: true,
	},
	// If this is set, the AWS SDK for Go refuses to work with an HTTP client of the program's own.
	{name: "AWS_CA_BUNDLE", base: allRoots, settings: []setting{awsSetting}, onlyIfUsed: true},
	{name: "NIX_SSL_CERT_FILE", base: systemRoots, onlyIfUsed: true},
}

// addVariables points each variable at a file with the CA, and what the variable's clients trusted.
func (b *builder) addVariables() {
	b.system = b.image.systemRoots()
	bases := map[base][]certificate{systemRoots: b.system, allRoots: slices.Concat(b.system, b.image.bundledRoots())}
	paths := map[base]string{
		noRoots:     b.addBundle(caFile, nil),
		allRoots:    b.addBundle("bundle.pem", bases[allRoots]),
		systemRoots: b.addBundle("system.pem", b.system),
	}
	b.systemBundle = paths[systemRoots]

	for _, v := range variables {
		replacing, added := b.image.configuredRoots(v)
		var file string
		switch {
		case v.onlyIfUsed && b.image.env[v.name] == "" && len(added) == 0:
			continue
		case len(replacing) > 0:
			file = b.addBundle(v.name+".pem", slices.Concat(added, replacing))
		case len(added) > 0:
			file = b.addBundle(v.name+".pem", slices.Concat(added, bases[v.base]))
		default:
			file = paths[v.base]
		}
		b.Env.set(b.image.env, v.name, file, v.fallbacks...)
	}
}

// configuredRoots returns the roots that the container has chosen for a variable's clients: those that take the place of
// its base, and those that count in addition.
func (im *image) configuredRoots(v variable) (replacing, added []certificate) {
	if own := im.namedBy(v.name); len(own) > 0 {
		return own, nil
	}
	for _, fallback := range v.fallbacks {
		replacing = im.namedBy(fallback)
		if len(replacing) > 0 {
			break
		}
	}
	for _, hidden := range v.hides {
		added = append(added, im.namedBy(hidden)...)
	}
	for _, s := range v.settings {
		added = append(added, im.found(im.values(s))...)
	}
	return replacing, added
}
