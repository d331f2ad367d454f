package policy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy/internal/tomltree"
)

const (
	// maxSecrets bounds a profile's secrets, each of which is searched for in every terminated response.
	maxSecrets = 64
	// maxHosts bounds the hosts of one secret or http table.
	maxHosts = 256
	// maxHeaders bounds the headers of one secret.
	maxHeaders = 32
	// maxNameSize bounds the name of a variable, a header or an MCP tool, in bytes.
	maxNameSize = 256
)

// secrets reads a profile's [[profiles.NAME.secrets]] tables.
func (d *decoder) secrets(p *profile, list *node) {
	lines := map[string]int{}
	for _, table := range d.tables(p, list, maxSecrets) {
		secret := d.secret(table)
		if line, seen := lines[secret.Env]; seen && secret.Env != "" {
			d.fail(table, "%s is already a secret on line %d; keep one table, and list all of its hosts there", secret.Env, line)
		}
		lines[secret.Env] = table.Line
		p.Secrets = append(p.Secrets, secret)
		p.secretLines = append(p.secretLines, table.Line)
	}
}

// tables returns the items of one of a profile's arrays of tables.
func (d *decoder) tables(p *profile, list *node, limit int) []*node {
	isNoTable := func(item *node) bool { return item.Kind != tomltree.Table }
	switch {
	case list == nil:
		return nil
	case list.Kind != tomltree.List || slices.ContainsFunc(list.Children, isNoTable):
		d.fail(list, "%s is a list of tables; start each with [[profiles.%s.%[1]s]]", list.Key, p.Name)
		return nil
	case len(list.Children) > limit:
		d.fail(list.Children[limit], "profile %s has %d %s tables and the limit is %d; merge some, or split the profile",
			p.Name, len(list.Children), list.Key, limit)
		return nil
	}
	return list.Children
}

// secret reads one table. Someone may have pasted the value into any of its keys, so a problem does not quote them.
func (d *decoder) secret(table *node) Secret {
	f := d.fields(d.withoutValue(table), "env", "hosts", "file", "headers")
	if f["env"] == nil {
		d.fail(table, "a secret has no env; add env = 'NAME', the variable in which the workload expects it")
	}
	return Secret{
		Env:     parseConfidential(d, f["env"], parseSecretVariable),
		Hosts:   d.hosts(table, f["hosts"]),
		File:    parseConfidential(d, f["file"], parseSecretFile),
		Headers: d.headers(f["headers"]),
	}
}

// withoutValue refuses the key "value", and returns a copy of the table without it.
func (d *decoder) withoutValue(table *node) *node {
	rest := *table
	rest.Children = nil
	for _, field := range table.Children {
		if foldKey(field.Key) == "value" {
			d.fail(field, "a policy must not hold a secret's value; remove this key, then put the value in a file and "+
				"name that in file, or have the client set the variable")
			continue
		}
		rest.Children = append(rest.Children, field)
	}
	return &rest
}

// hosts reads the hosts of a secret or an http table.
func (d *decoder) hosts(table, list *node) []Destination {
	if len(items(list)) == 0 {
		d.fail(table, "this %s table has no hosts; add hosts = ['api.example.com:443']", table.Key)
	}
	if !d.requireAtMost(list, maxHosts, "merge them with wildcards") {
		return nil
	}
	var hosts []Destination
	for _, item := range items(list) {
		hosts = append(hosts, parseConfidential(d, item, parseHost))
	}
	return hosts
}

func (d *decoder) headers(list *node) []string {
	if list != nil && len(items(list)) == 0 {
		d.fail(list, "headers is empty, so the secret could never be sent; list one, or remove headers for the usual ones")
	}
	if !d.requireAtMost(list, maxHeaders, "list only those that carry the secret") {
		return nil
	}
	var headers []string
	for _, item := range items(list) {
		if name := parseConfidential(d, item, parseSecretHeader); !slices.Contains(headers, name) {
			headers = append(headers, name)
		}
	}
	return headers
}

// requireAtMost reports whether a list is within a limit, and records a problem if it is not.
func (d *decoder) requireAtMost(list *node, limit int, fix string) bool {
	count := len(items(list))
	if count > limit {
		d.fail(list, "%s has %d entries and the limit is %d; %s", list.Key, count, limit, fix)
	}
	return count <= limit
}

// Each error of these parsers is the rest of a sentence that starts with the key.

// parseHost reads a name or a wildcard, with an optional port.
func parseHost(s string) (Destination, error) {
	host, err := parseDestination(s)
	switch {
	case err != nil && strings.Contains(s, "/"):
		return Destination{}, errors.New("has a URL; write only the server's name and port, like api.example.com:443")
	case err != nil:
		return Destination{}, errors.New("has an entry that is not a host; write a name or *.name, then :PORT if you wish")
	case host.Name == "":
		return Destination{}, fmt.Errorf("has the address %s, and a server is recognized by its SNI; "+
			"write the name that is in its certificate", s)
	}
	return host, nil
}

func parseSecretFile(s string) (string, error) {
	file, err := parsePath(s)
	if err != nil || file == "/" {
		return "", errors.New("is not the absolute path of a file; " +
			"put the value in a file such as /etc/bulkhead/secrets/NAME, and name that")
	}
	return file, nil
}

const (
	asciiLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	asciiDigits  = "0123456789"
)

// consistsOf reports whether s is not empty, and has only characters of the set.
func consistsOf(s, set string) bool { return s != "" && strings.Trim(s, set) == "" }

// systemVariables say where programs and their settings are. A placeholder in one would break the workload.
var systemVariables = []string{
	"PATH", "HOME", "HOSTNAME", "USER", "SHELL", "PWD", "TERM", "TMPDIR", "LANG",
	"LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "NODE_PATH", "NODE_OPTIONS", "CLASSPATH",
	"JAVA_HOME", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY",
}

// trustVariables say which CAs a program trusts. The shim sets such variables to add the sandbox's CA.
var trustVariables = []string{
	"SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH",
	"NODE_EXTRA_CA_CERTS", "NPM_CONFIG_CAFILE", "DENO_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO",
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NIX_SSL_CERT_FILE", "APT_CONFIG", "SYSTEM_WGETRC",
	"JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "CATALINA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS",
}

func parseSecretVariable(s string) (string, error) {
	const fix = "name the variable that holds the key, like API_KEY"
	switch {
	case !consistsOf(s, asciiLetters+asciiDigits+"_") || consistsOf(s[:1], asciiDigits):
		return "", errors.New("is not a variable's name, which has letters, digits and _ and starts with no digit; " + fix)
	case len(s) > maxNameSize:
		return "", fmt.Errorf("is longer than the limit of %d bytes; %s", maxNameSize, fix)
	case slices.Contains(systemVariables, strings.ToUpper(s)):
		return "", fmt.Errorf("is %s, where a placeholder would break the workload; %s", s, fix)
	case slices.Contains(trustVariables, strings.ToUpper(s)):
		return "", fmt.Errorf("is %s, which says which CAs the workload trusts; %s", s, fix)
	}
	return s, nil
}

// transportHeaders route, frame or encode a request, or end at the next hop (RFC 9110, section 7.6.1).
var transportHeaders = []string{
	"host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "http2-settings",
	"content-length", "content-encoding", "content-type", "content-range", "accept-encoding", "range", "if-range",
	"via", "forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto",
	"proxy-connection", "proxy-authorization", "proxy-authenticate",
	"sec-websocket-key", "sec-websocket-version", "sec-websocket-extensions",
}

// parseSecretHeader returns a field name (RFC 9110, section 5.1) in lower case. It has no *, which would pass for a glob.
func parseSecretHeader(s string) (string, error) {
	const fix = "list the name of the header that carries the key, like X-Api-Key"
	name := strings.ToLower(s)
	switch {
	case !consistsOf(s, asciiLetters+asciiDigits+"!#$%&'+-.^_`|~"):
		return "", errors.New("has an entry that is not a header's name; " + fix)
	case len(name) > maxNameSize:
		return "", fmt.Errorf("has an entry that is longer than the limit of %d bytes; %s", maxNameSize, fix)
	case slices.Contains(transportHeaders, name):
		return "", fmt.Errorf("has %s, which controls how a request is delivered; %s", s, fix)
	}
	return name, nil
}
