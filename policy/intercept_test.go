package policy_test

import (
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	allowAPI = "network.egress = 'allowlist'\nnetwork.allow = 'api.a.test:443'\n"
	// secretTable and httpTable start a table, to which a test adds keys.
	secretTable = "[[profiles.sandboxed.secrets]]\n"
	httpTable   = "[[profiles.sandboxed.http]]\n"
	apiHosts    = "hosts = 'api.a.test:443'\n"
	apiSecret   = secretTable + "env = 'KEY'\n" + apiHosts
	apiRule     = httpTable + apiHosts + "allow = 'GET /v1/**'\n"

	fullInterception = `network.egress = "allowlist"
network.allow = ["api.a.test:443", "*.b.test"]
network.ca_file = "/srv/pki/ca.pem"

[[profiles.sandboxed.secrets]]
env = " api_Key1 "
hosts = ["API.a.test.:443", "*.b.test"]
file = "/srv/secrets//key"
headers = ["X-Token", "x-token", "Cookie"]

[[profiles.sandboxed.secrets]]
env = "OTHER"
hosts = "x.b.test"

[[profiles.sandboxed.http]]
hosts = ["api.a.test:443"]
allow = ["get  /Acme/**", "* /@scope%2fname/"]
deny = "DELETE /**"

[[profiles.sandboxed.http]]
hosts = ["*.b.test"]
allow = []
mcp_tools = []

[[profiles.sandboxed.http]]
hosts = ["mcp.b.test"]
deny = []
mcp_tools = ["Search_*"]
`
)

// problemsOf returns the errors in a policy whose default profile has the given settings, which start on line 3.
func problemsOf(t *testing.T, settings string) []policy.Problem {
	_, err := policy.Parse([]byte("version = 1\n[profiles.sandboxed]\n" + settings))
	invalid, ok := errors.AsType[*policy.ParseError](err)
	require.True(t, ok, "accepted: %s", settings)
	return invalid.Problems
}

func TestSecretsAndHTTPRulesReachEveryUserOfTheSettings(t *testing.T) {
	api := policy.Destination{Name: "api.a.test", Port: 443}
	wildcard := policy.Destination{Name: "*.b.test"}
	secrets := []policy.Secret{
		{
			Env: "api_Key1", Hosts: []policy.Destination{api, wildcard},
			File: "/srv/secrets/key", Headers: []string{"x-token", "cookie"},
		},
		{Env: "OTHER", Hosts: []policy.Destination{{Name: "x.b.test"}}},
	}
	tables := []policy.HTTPRule{
		{
			Hosts: []policy.Destination{api},
			Allow: []policy.RequestPattern{{Method: "GET", Path: "/Acme/**"}, {Method: "*", Path: "/@scope%2fname/"}},
			Deny:  []policy.RequestPattern{{Method: "DELETE", Path: "/**"}},
		},
		{Hosts: []policy.Destination{wildcard}, Allow: []policy.RequestPattern{}, MCPTools: []string{}},
		{Hosts: []policy.Destination{{Name: "mcp.b.test"}}, MCPTools: []string{"Search_*"}},
	}

	p := withProfile(t, fullInterception)
	assert.Empty(t, p.Warnings())
	scribbled := admit(t, p, "ctr-plain").Network
	clear(scribbled.Secrets[0].Hosts)
	clear(scribbled.HTTP[0].Allow)

	d := admit(t, p, "ctr-plain")
	stored := parsePlan(t, marshal(t, planOf(t, d)))
	_, ofProfile, err := p.ProfileNetwork("sandboxed")
	require.NoError(t, err)
	reloaded := reload(t, allowAPI, fullInterception)
	assert.Empty(t, reloaded.Skipped)

	for name, n := range map[string]policy.Network{
		"decision": d.Network, "plan": stored.Decision().Network, "profile": ofProfile, "reload": reloaded.Network,
	} {
		assert.Equal(t, secrets, n.Secrets, name)
		assert.Equal(t, tables, n.HTTP, name)
		assert.Equal(t, "/srv/pki/ca.pem", n.CAFile, name)
		assert.False(t, n.AuditHTTP, name)
	}

	pause := parsePlan(t, marshal(t, planOf(t, admit(t, p, "kubelet-plain-pause"))))
	assert.Empty(t, admit(t, p, "kubelet-plain-app", func(r *policy.Request) { r.Pod = pause.Decision() }).Violations)
}

func TestOnlyTablesThatAreSetChangeTheDigestAndTheFingerprint(t *testing.T) {
	plain := withProfile(t, allowAPI)
	empty := withProfile(t, allowAPI+"secrets = []\nhttp = []")
	assert.Equal(t, plain.ProfileDigest("sandboxed"), empty.ProfileDigest("sandboxed"))
	assert.NotRegexp(t, `(?i)"(secrets|http|audithttp|ca_?file)"`, string(marshal(t, planOf(t, admit(t, plain, "ctr-plain")))))

	seen := map[string]bool{}
	for _, settings := range []string{
		"", "network.ca_file = '/a'", apiSecret, apiSecret + "file = '/a'", apiRule, apiRule + "mcp_tools = []",
	} {
		p := withProfile(t, allowAPI+settings)
		for _, hash := range []string{p.ProfileDigest("sandboxed"), admit(t, p, "ctr-plain").Fingerprint()} {
			assert.NotContains(t, seen, hash, settings)
			seen[hash] = true
		}
	}
}

func TestInvalidSecretsAndHTTPRules(t *testing.T) {
	// Each case is wrong on its last line, unless what is wrong is its table as a whole.
	named := func(name string) string { return secretTable + apiHosts + "env = '" + name + "'" }
	sentTo := func(hosts string) string { return secretTable + "env = 'KEY'\nhosts = " + hosts }
	denying := func(entry string) string { return httpTable + apiHosts + "deny = ['GET /',\n'" + entry + "']" }
	const pasted = "sk-hunter2"
	for settings, want := range map[string]string{
		named(""):                        "env is not a variable's name",
		named("1KEY"):                    "env is not a variable's name",
		named("KEY=" + pasted):           "env is not a variable's name",
		named(strings.Repeat("K", 257)):  "limit of 256 bytes",
		named("PATH"):                    "would break the workload",
		named("SSL_CERT_FILE"):           "which CAs the workload trusts",
		named("npm_config_cafile"):       "which CAs the workload trusts",
		sentTo("'10.0.0.1:443'"):         "has the address 10.0.0.1:443",
		sentTo("'10.0.0.0/8'"):           "has the address 10.0.0.0/8",
		sentTo("'*'"):                    "is not a host",
		sentTo("'https://x:hunter2@a/'"): "has a URL",

		sentTo("[" + numbered(257, "'h#.test',") + "]"):         "257 entries and the limit is 256",
		apiSecret + "file = '" + pasted + "'":                   "file is not the absolute path of a file",
		apiSecret + "Value = '" + pasted + "'":                  "must not hold a secret's value",
		apiSecret + "token = '" + pasted + "'":                  "unknown key token",
		apiSecret + "headers = []":                              "headers is empty",
		apiSecret + "headers = 'X-Key: " + pasted + "'":         "not a header's name",
		apiSecret + "headers = 'X-*'":                           "not a header's name",
		apiSecret + "headers = 'Host'":                          "has Host, which controls",
		apiSecret + "headers = 'transfer-encoding'":             "which controls",
		apiSecret + "headers = 'Proxy-Authorization'":           "which controls",
		apiSecret + "headers = [" + numbered(33, "'h#',") + "]": "the limit is 32",
		"secrets = ['" + pasted + "']":                          "start each with [[profiles.sandboxed.secrets]]",
		"secrets.KEY = '" + pasted + "'":                        "start each with [[profiles.sandboxed.secrets]]",
		"secrets = [" + numbered(65, "{},") + "]":               "the limit is 64",
		"secrets = [{ hosts = 'a.test' }]":                      "has no env",
		"secrets = [{ env = 'KEY', hosts = [] }]":               "has no hosts",
		"http = [{ allow = [] }]":                               "has no hosts",
		"http = [{ hosts = 'a.test' }]":                         "limits nothing",
		"http = [{ hosts = 'a.test', deny = [] }]":              "limits nothing",
		"http = [{ hosts = 'a.test', alow = [] }]":              "did you mean allow?",
		"http = [" + numbered(257, "{},") + "]":                 "the limit is 256",
		"network.ca_file = 'ca.pem'":                            "not an absolute path",
		apiRule + "mcp_tools = 'a, b'":                          "an entry for each tool",
		apiRule + "mcp_tools = ['']":                            "is not a tool's name",
		denying("/v1/**"):                                       "is not a method and a path",
		denying("GET"):                                          "is not a method and a path",
		denying("GET,POST /"):                                   "does not start with one method",
		denying("any /"):                                        "* for every method",
		denying("GET https://a.test/"):                          "does not start with a slash",
		denying("GET /a b"):                                     "write %20",
		denying("GET /a?b=c"):                                   "has a query",
		denying("GET /repos/{owner}"):                           "has braces",
		denying("GET /100%"):                                    "starts no escape",
		denying("GET /%2a"):                                     "literal asterisk",
		denying("GET /a%5cb"):                                   "has a backslash",
		denying("GET /%ff"):                                     "not UTF-8",
		denying("GET /a//b"):                                    "empty segment",
		denying("GET /a/%2Fb"):                                  "empty segment",
		denying("GET /a/../b"):                                  "segment of dots",
		denying("GET /a/%2e"):                                   "segment of dots",
		denying("GET /a\u200b"):                                 "invisible character",
		denying("GET /a**"):                                     "** inside a segment",
		denying("GET /" + strings.Repeat("a", 1020)):            "limit of 1024 bytes",

		"http = [{ hosts = 'a.test', mcp_tools = [" + numbered(4097, "'t#',") + "] }]": "more than 4096 entries",
	} {
		problems := problemsOf(t, allowAPI+settings)
		if assert.Len(t, problems, 1, settings) {
			assert.Contains(t, problems[0].Message, want)
			assert.NotContains(t, problems[0].Message, "hunter2")
			assert.Equal(t, 5+strings.Count(settings, "\n"), problems[0].Line, want)
		}
	}

	assert.Contains(t, problemsOf(t, allowAPI+apiSecret+apiSecret)[0].String(), "line 8: KEY is already a secret on line 5")
}

func TestSecretsAndHTTPRulesNeedAnEgressModeThatCarriesThem(t *testing.T) {
	for settings, want := range map[string]struct{ secrets, http bool }{
		"":                                {},
		"network.egress = 'none'":         {},
		"mode = 'audit'":                  {},
		"network.egress = 'public'":       {secrets: true},
		"traits = 'multi-agent'":          {secrets: true},
		"network.learn = true":            {secrets: true},
		"traits = 'generated-code'":       {secrets: true, http: true},
		allowAPI + "mode = 'audit'":       {secrets: true, http: true},
		allowAPI + "network.learn = true": {secrets: true, http: true},
	} {
		for table, valid := range map[string]bool{apiSecret: want.secrets, apiRule: want.http} {
			if valid {
				withProfile(t, settings+"\n"+table)
			} else if problems := problemsOf(t, settings+"\n"+table); assert.Len(t, problems, 1) {
				assert.Contains(t, problems[0].Message, "set network.egress to", settings)
			}
		}
	}
}

func TestSecretsAndHTTPRulesNeedAGatewayInAuditModeToo(t *testing.T) {
	const auditMode = "backends = ['runc']\nmode = 'audit'\n" + allowAPI
	exec := &policy.ExecRequest{Process: readJSON[specs.Process](t, "exec/nerdctl-exec-privileged.json")}
	for setting, table := range map[string]string{"secrets": apiSecret, "http rules": apiRule} {
		p := withProfile(t, auditMode+table)
		for name, bypass := range map[string]change{
			"a backend with no gateway": backendIs(policy.BackendStatus{}),
			"the host's network":        namespace(specs.NetworkNamespace, "host"),
			"CAP_NET_ADMIN":             capability(bounding, "CAP_NET_ADMIN"),
		} {
			assert.Contains(t, admit(t, p, "ctr-plain", bypass).Refusal(), setting, name)
		}

		d := admit(t, p, "ctr-plain")
		require.Empty(t, d.Violations)
		assert.Equal(t, policy.EgressOpen, d.Egress)
		assert.Equal(t, policy.EgressAllowlist, d.Network.Watched)
		assert.Equal(t, table == apiRule, d.Network.AuditHTTP)
		_, verdict := d.AdmitExec(exec)
		assert.Equal(t, []string{"floor.capability"}, checksOf(verdict.Violations))
	}
}

func TestAReloadCanEndAuditModeForHTTPRulesButNotStartIt(t *testing.T) {
	const enforced = "traits = 'generated-code'\n" + allowAPI + apiRule
	const audited = "mode = 'audit'\n" + enforced
	assert.True(t, reload(t, audited, audited).Network.AuditHTTP)
	assert.False(t, reload(t, audited, enforced).Network.AuditHTTP)
	assert.False(t, reload(t, enforced, audited).Network.AuditHTTP)
}

func TestAWorkloadWithNoNetworkKeepsItsSecrets(t *testing.T) {
	offline := admit(t, withProfile(t, allowAPI+apiSecret+apiRule), "ctr-plain", annotate(policy.AnnotationEgress, "none"))
	const wasm = "backends = ['wasm']\n" + allowAPI + apiSecret
	module := all(program("/a.wasm"), func(r *policy.Request) { host(r).Module = func(int, string) bool { return true } })
	onWasm := admit(t, withProfile(t, wasm), "ctr-plain", module)

	for _, d := range []*policy.Decision{offline, onWasm} {
		require.Empty(t, d.Violations)
		assert.Equal(t, policy.EgressNone, d.Egress)
		assert.Len(t, d.Network.Secrets, 1)
		assert.False(t, addsCA(d))
	}
	assert.Equal(t, onWasm.Network, reload(t, wasm, wasm, module).Network)
}

func addsCA(d *policy.Decision) bool {
	return slices.ContainsFunc(d.Changes, func(change string) bool { return strings.Contains(change, "the sandbox's CA") })
}

func TestTheChangesSayWhichContainersGetTheCA(t *testing.T) {
	p := withProfile(t, allowAPI+apiRule)
	assert.True(t, addsCA(admit(t, p, "ctr-plain")))
	assert.True(t, addsCA(admit(t, p, "kubelet-plain-app")))
	assert.False(t, addsCA(admit(t, p, "kubelet-plain-pause")))
	assert.False(t, addsCA(admit(t, withProfile(t, allowAPI), "ctr-plain")))
}

func TestNoProfileCanMountASecretsFileOrTheCAFile(t *testing.T) {
	p := withProfile(t, "[profiles.other]\n"+strings.ReplaceAll(fullInterception, "sandboxed", "other"))
	for source, want := range map[string]string{
		"/srv/secrets/key": "a secret's file", "/srv/secrets": "a secret's file", "/srv/pki": "network.ca_file",
	} {
		assert.Contains(t, admit(t, p, "ctr-plain", bind(source, "ro")).Refusal(), want)
	}
	assert.Empty(t, admit(t, p, "ctr-plain", bind("/srv/secrets/other")).Violations)
}

// FuzzRequestPattern checks that an entry which is accepted has what the matcher relies on, and reads back as itself.
func FuzzRequestPattern(f *testing.F) {
	for _, seed := range []string{"GET /", "post /a/*/b*/**", "* /@a%2Fb/", "GET /%2e%2e", "GET /a%2", "M-SEARCH\t/é"} {
		f.Add(seed)
	}
	parseEntry := func(entry string) (policy.RequestPattern, bool) {
		p, err := policy.Parse([]byte("version = 1\n[profiles.sandboxed]\n" + allowAPI + httpTable + apiHosts +
			"allow = " + strconv.Quote(entry)))
		if err != nil {
			return policy.RequestPattern{}, false
		}
		_, settings, _ := p.ProfileNetwork("sandboxed")
		return settings.HTTP[0].Allow[0], true
	}
	f.Fuzz(func(t *testing.T, entry string) {
		pattern, valid := parseEntry(entry)
		if !valid {
			return
		}
		require.Regexp(t, `^(\*|[A-Z-]+) /[^\s?#]*$`, pattern.String())
		for segment := range strings.SplitSeq(pattern.Path, "/") {
			decoded, err := url.PathUnescape(segment)
			require.NoError(t, err)
			require.NotContains(t, []string{".", ".."}, decoded)
			require.Equal(t, segment == "**", strings.Contains(decoded, "**"))
		}
		again, _ := parseEntry(pattern.String())
		require.Equal(t, pattern, again)
	})
}
