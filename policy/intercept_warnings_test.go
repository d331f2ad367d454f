package policy_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// assertWarning checks that a profile gets one warning that has a text, or none if that is empty.
func assertWarning(t *testing.T, settings, want string) {
	t.Helper()
	warnings := withProfile(t, settings).Warnings()
	if want == "" {
		assert.Empty(t, warnings, settings)
	} else if assert.Len(t, warnings, 1, settings) {
		assert.Contains(t, warnings[0].String(), want)
	}
}

// listOf returns a TOML list of the words in a text.
func listOf(words string) string { return "['" + strings.Join(strings.Fields(words), "', '") + "']\n" }

// ruled returns a profile that allows some destinations, and has a deny-only http table for some hosts.
func ruled(allow, hosts string) string {
	return "network.egress = 'allowlist'\nnetwork.allow = " + listOf(allow) +
		httpTable + "deny = 'POST /**'\nhosts = " + listOf(hosts)
}

func TestEachWayRoundAnHTTPRuleIsReported(t *testing.T) {
	const (
		port    = "by another port"
		name    = "by another name"
		address = "by an address"
	)
	for _, c := range []struct{ allow, hosts, want string }{
		{"git.a.test:443", "git.a.test:443", ""},
		{"git.a.test", "git.a.test:443", "line 5: allowing git.a.test leaves a way round the http rules for git.a.test:443"},
		{"git.a.test:443 git.a.test:22", "git.a.test:443", port},
		{"git.a.test:443 git.a.test:5432", "*.a.test:443", port},
		{"git.a.test git.a.test:22", "git.a.test", ""},
		{"git.a.test:443 git.a.test:80", "git.a.test:443 git.a.test:80", ""},

		{"*.a.test:443", "git.a.test:443", name},
		{"*.a.test:443", "git.a.test:443 *.a.test:443", ""},
		{"*.test:443", "git.a.test:443", name},
		{"a.test:443 *.a.test:443", "a.test:443", name},
		{"a.test:443 *.a.test:443", "*.a.test:443", name},
		{"a.test:443 ssh.a.test:22 www.a.test", "a.test:443", "allowing ssh.a.test:22, www.a.test may leave"},
		{"git.a.test:443 git:443", "git.a.test:443", name},
		{"git.a.co.uk:443 www.a.co.uk:443", "git.a.co.uk:443", name},
		{"git.a.co.uk:443 b.co.uk:443", "git.a.co.uk:443", ""},
		{"git.a.test:443 git.b.test *.c.test", "git.a.test:443", ""},
		{"git.a.test:443 db.a.test:5432", "git.a.test:443", ""},

		{"git.a.test:443 192.0.2.1:22", "git.a.test:443", address},
		{"git.a.test:443 2001:db8::/32", "git.a.test:443", address},
	} {
		assertWarning(t, ruled(c.allow, c.hosts), c.want)
	}

	github := ruled("github.com:443", "github.com:443")
	for settings, want := range map[string]string{
		"network.presets = ['python', 'node']":    "",
		"network.presets = 'github'":              "api.github.com:443 (preset github), codeload.github.com:443 (preset github)",
		"network.allow_private = 'github.com:22'": port,
		"mode = 'audit'":                          "deny nothing in audit mode",

		"network.presets = 'github'\nnetwork.deny = '*.github.com'": "",
	} {
		assertWarning(t, settings+"\n"+github, want)
	}
	assertWarning(t, "network.presets = 'apt'\n"+ruled("b.test", "*.debian.org:443"), port)
	assert.Contains(t, withProfile(t, "network.learn = true\n"+github).Warnings()[1].Message, "network.learn leaves a way round")
}

func TestWarningsAboutOneTable(t *testing.T) {
	secret := func(hosts string) string { return secretTable + "env = 'KEY'\nhosts = " + listOf(hosts) }
	const public = "network.egress = 'public'\n"
	for settings, want := range map[string]string{
		allowAPI + apiSecret + apiRule:                          "",
		allowAPI + secret("api.a.test *.a.test:443"):            "",
		allowAPI + secret("api.a.test:8443"):                    "line 5: egress does not allow api.a.test:8443",
		allowAPI + secret("*.b.test a.test"):                    "egress does not allow *.b.test, a.test",
		"traits = 'generated-code'\n" + apiSecret:               "egress does not allow",
		ruled("a.test", "b.test"):                               "egress does not allow b.test",
		ruled("*.a.test:443", "x.y.a.test *.a.test"):            "",
		public + secret("b.test"):                               "",
		public + "network.deny = '*.test'\n" + secret("b.test"): "network.deny blocks b.test",
		public + secret("b.test:80"):                            "never sent without TLS",
		public + secret("*.com"):                                "anyone who gets a name under *.com",
		public + secret("*.co.uk:443"):                          "anyone who gets a name",
		public + secret("*.github.io"):                          "anyone who gets a name",
		public + "network.ca_file = '/a'":                       "network.ca_file has no effect",
		allowAPI + apiRule + "deny = 'PSOT /**'":                "did you mean POST?",
		allowAPI + apiRule + "deny = 'PROPFIND /**'":            "",

		allowAPI + apiRule + httpTable + "hosts = '*.a.test'\nallow = '* /**'": "line 5: allow does not limit api.a.test:443",
	} {
		assertWarning(t, settings, want)
	}
}

func TestALooserTableDoesNotHideAWayRoundAnother(t *testing.T) {
	const port, wildcard = "rules for git.a.test:443, by another port", "hosts = '*.a.test'\n"
	for _, c := range []struct{ allow, own, other, want string }{
		{"git.a.test", "allow = 'GET /**'", wildcard + "deny = '* /admin/**'", port},
		{"git.a.test:443 git.a.test:8443", "mcp_tools = 'get'", wildcard + "allow = 'GET /a'", port},
		{"*.a.test", "deny = 'POST /**'", wildcard + "allow = 'GET /a'", port},
		{"git.a.test:443", "allow = 'GET /**'", wildcard + "deny = '* /admin/**'", ""},
		{"git.a.test", "allow = 'GET /b'", wildcard + "allow = 'GET /a'", ""},
		{"git.a.test:443 git.a.test:8443", "allow = 'GET /**'", "hosts = 'git.a.test:8443'\ndeny = 'PUT /**'", ""},

		{"git.a.test:443", "mcp_tools = 'get'", wildcard + "mcp_tools = '*'", "mcp_tools does not limit git.a.test:443"},
		{"git.a.test:443", "mcp_tools = 'get_a'", wildcard + "mcp_tools = 'get_*'", "allows get_* there"},
		{"git.a.test:443", "mcp_tools = 'put'", wildcard + "mcp_tools = 'get_*'", ""},
		{"git.a.test:443", "allow = 'POST /a'", wildcard + "allow = 'POST /**'", "allows POST /** there"},
		{"git.a.test:443", "allow = 'GET /**'", wildcard + "allow = 'POST /**'", "allows POST /** there"},
		{"git.a.test:443", "allow = 'GET /v1/a'", wildcard + "allow = 'GET /v1/**'", "allows GET /v1/** there"},
		{"git.a.test:443", "allow = []", wildcard + "allow = 'GET /**'", "allows GET /** there"},
		{"git.a.test:443", "allow = 'POST /a'", wildcard + "allow = 'GET /**'", ""},
		{"git.a.test:443", "allow = 'GET /v10'", wildcard + "allow = 'GET /v1/**'", ""},
		{"git.a.test:443 *.b.test", "allow = 'POST /a'", "hosts = '*.b.test'\nallow = '* /**'", ""},
	} {
		assertWarning(t, "network.egress = 'allowlist'\nnetwork.allow = "+listOf(c.allow)+
			httpTable+"hosts = 'git.a.test:443'\n"+c.own+"\n"+httpTable+c.other, c.want)
	}
}

func TestADenyEntryThatMatchesLessThanItSeemsTo(t *testing.T) {
	for entry, want := range map[string]string{
		"DELETE /*":                  "one segment only; write 'DELETE /**'",
		"* /admin/*":                 "write '* /admin/**'",
		"DELETE /repos/:owner/:repo": "write 'DELETE /repos/*/*'",
		"PUT /users/<id>.json":       "write 'PUT /users/*.json'",
		"GET /admin/.*":              "not a regular expression; write 'GET /admin/**'",
		"DELETE /repos/*/*":          "",
		"POST /v1/*:generate":        "",
		"GET /**/%2E*":               "",
	} {
		assertWarning(t, allowAPI+apiRule+"deny = '"+entry+"'", want)
	}
}

func TestAKeyInADirectoryThatIsMeantToBeMounted(t *testing.T) {
	const mounts = "mounts.allow = ['/srv/work']\n"
	assertWarning(t, mounts+allowAPI+apiSecret+"file = '/srv/work/a/key'", "a mount that has /srv/work/a/key is refused")
	assertWarning(t, mounts+"network.ca_file = '/srv/work/ca'\n"+allowAPI+apiSecret, "the file of network.ca_file")
	assertWarning(t, mounts+allowAPI+apiSecret+"file = '/srv/workers/key'", "")
}

func TestAFileSecretInAProfileThatAnAuthorCanChoose(t *testing.T) {
	const warning = "the secret KEY comes from a host file, and a workload's author can choose profile "
	const keyed = "[profiles.keyed]\n" + allowAPI + "secrets = [{ env = 'KEY', hosts = 'api.a.test', file = '/a' }]\n"
	rule := func(profile, match string) string {
		return "[[rules]]\nprofile = '" + profile + "'\nmatch = { " + match + " }\n"
	}
	const isDefault = "default_profile = 'keyed'\n"
	for _, c := range []struct{ top, rules, want string }{
		{"", rule("keyed", "annotations.team = 'a'"), "through rule 1"},
		{"", rule("keyed", "runtime = 'io.containerd.bulkhead-a.v1', namespace = '*'"), "through rule 1"},
		{"", rule("keyed", "annotations.team = 'a', namespace = 'k8s.io'"), "from any Kubernetes namespace"},
		{"", rule("keyed", "annotations.team = 'a', pod_namespace = 'a'"), ""},
		{"", rule("keyed", "annotations.team = 'a', namespace = 'ci'"), ""},
		{"", rule("keyed", "namespace = 'ci'"), ""},
		{"", rule("sandboxed", "annotations.a = 'b'") + rule("keyed", "namespace = '*'"), "by not matching rule 1"},
		{isDefault, "", ""},
		{isDefault, rule("sandboxed", "namespace = 'ci'"), ""},
		{isDefault, rule("sandboxed", "annotations.untrusted = 'yes'"), "by not matching rule 1"},
	} {
		for text, want := range map[string]string{keyed: c.want, strings.Replace(keyed, ", file = '/a'", "", 1): ""} {
			var found string
			for _, w := range parse(t, "version = 1\n"+c.top+text+c.rules).Warnings() {
				if strings.HasPrefix(w.Message, warning) {
					found = w.Message
				}
			}
			assert.Equal(t, want == "", found == "", "%v: %s", c, found)
			assert.Contains(t, found, want)
		}
	}
}

func TestARuleThatAnAuthorControlsMustNotLoosenSecretsOrHTTPRules(t *testing.T) {
	for _, c := range []struct{ standard, chosen, want string }{
		{"", apiSecret + "file = '/a'", "secrets from host files"},
		{apiSecret, "", "less protection for secrets"},
		{apiRule, "", "looser http rules"},
		{apiRule, apiRule + httpTable + apiHosts + "allow = 'PUT /**'", "looser http rules"},
		{apiSecret, "network.ca_file = '/a'\n" + apiSecret, "other trusted CAs"},
		{apiRule, apiSecret + apiRule + httpTable + apiHosts + "deny = 'GET /v1/a'", ""},
	} {
		chosen := "\n[profiles.chosen]\n" + allowAPI + strings.ReplaceAll(c.chosen, "sandboxed", "chosen")
		const rule = "\n[[rules]]\nmatch.annotations.a = 'b'\nprofile = 'chosen'"
		warnings := withProfile(t, allowAPI+c.standard+chosen+rule).Warnings()
		if c.want == "" {
			assert.Empty(t, warnings, c)
		} else if assert.NotEmpty(t, warnings, c) {
			assert.Contains(t, warnings[len(warnings)-1].Message, c.want)
		}
	}
}

func TestAGrantIsComparedWithTheHTTPRules(t *testing.T) {
	settings := networkOf(t, allowAPI+apiRule)
	assert.Contains(t, settings.HTTPBypass(policy.Destination{Name: "api.a.test", Port: 22}), "by another port")
	assert.Empty(t, settings.HTTPBypass(policy.Destination{Name: "b.test"}))
	assert.Empty(t, new(policy.Network).HTTPBypass(policy.Destination{Name: "api.a.test"}))
}
