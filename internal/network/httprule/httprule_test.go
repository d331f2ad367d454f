package httprule

import (
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func patterns(entries ...string) []policy.RequestPattern {
	parsed := []policy.RequestPattern{}
	for _, entry := range entries {
		method, path, _ := strings.Cut(entry, " ")
		parsed = append(parsed, policy.RequestPattern{Method: method, Path: path})
	}
	return parsed
}

var gitRules = Rules{
	allow: patterns("GET /acme/**", "POST /acme/*/git-upload-pack"),
	deny:  patterns("* /acme/payroll/**"),
}

func TestARequestIsJudgedByMethodAndPath(t *testing.T) {
	for request, rule := range map[string]string{
		"GET /acme":                          "http.allow GET /acme/**",
		"GET /acme/":                         "http.allow GET /acme/**",
		"HEAD /acme/app":                     "http.allow GET /acme/**",
		"GET /acme/app.git/info/refs":        "http.allow GET /acme/**",
		"GET /acme/payroll-tools/x":          "http.allow GET /acme/**",
		"GET /acme/app/payroll":              "http.allow GET /acme/**",
		"GET /acme/a%20b/caf%C3%A9/100%25":   "http.allow GET /acme/**",
		"GET /acme/C%23/why%3F/a;b=c/a..b":   "http.allow GET /acme/**",
		"GET /acme/app/tree/feature%2Fx":     "http.allow GET /acme/**",
		"GET /acme/.github/.gitignore":       "http.allow GET /acme/**",
		"GET /%61cme/app":                    "http.allow GET /acme/**",
		"POST /acme/app.git/git-upload-pack": "http.allow POST /acme/*/git-upload-pack",
	} {
		method, path, _ := strings.Cut(request, " ")
		verdict := gitRules.Request(method, path)
		assert.True(t, verdict.Allowed, "%s: %s", request, verdict.Reason)
		assert.Equal(t, rule, verdict.Rule, request)
	}

	for _, request := range []string{
		"GET /", "GET /acmes/app", "GET /ACME/app", "get /acme/app", "PUT /acme/app", "POST /acme/app/git-receive-pack",
		"POST /acme/git-upload-pack", "POST /acme/a/b/git-upload-pack",
		// One reading of each of these is allowed, and another is not.
		"POST /acme/a%2Fb/git-upload-pack", "POST /acme%2Fapp/git-upload-pack", "POST /acme/app%3F/git-upload-pack",
		"POST /acme/;x/git-upload-pack", "GET /acme;x/app",
	} {
		method, path, _ := strings.Cut(request, " ")
		verdict := gitRules.Request(method, path)
		assert.False(t, verdict.Allowed, request)
		assert.Equal(t, RuleAllow, verdict.Rule, request)
	}
}

var deniedSpellings = []string{
	"/acme/payroll", "/acme/payroll/", "/acme/payroll/2026", "/acme/PAYROLL/2026", "/acme/%70ayroll/2026",
	"/acme/payroll%2F2026", "/acme%2fpayroll/2026", "/acme/payroll;v=1/2026", "/acme/;/payroll/2026", "/acme/payroll%3B/2026",
	"/acme/payroll%3F/x", "/acme/payroll%23", "/acme/payroll./2026", "/acme/payroll%20/2026", "/acme/payroll.git/info/refs",
	"/acme/Payroll.GIT/info/refs", "/acme/%EF%BD%90ayroll/2026",
}

var ambiguousSpellings = map[string]string{
	"/acme/app/../payroll":                      "dots",
	"/acme/./payroll":                           "dots",
	"/acme/app/%2e%2E/payroll":                  "dots",
	"/acme/app/..%2Fpayroll":                    "dots",
	"/acme/app/..;/payroll":                     "dots",
	"/acme/app/..%20/payroll":                   "dots",
	"/acme/app/..":                              "dots",
	"/acme/app/%EF%BC%8E%EF%BC%8E/payroll":      "dots",
	"/acme//payroll":                            "empty segment",
	"//acme/payroll":                            "empty segment",
	"/acme/%2Fpayroll":                          "empty segment",
	`/acme/app\..\payroll`:                      "backslash",
	"/acme/app%5C..%5Cpayroll":                  "backslash",
	"/acme/%2570ayroll":                         "twice",
	"/acme/%25u0070ayroll":                      "twice",
	"/acme/%u0070ayroll":                        "starts no escape",
	"/acme/payroll%":                            "starts no escape",
	"/acme/payroll%00":                          "control",
	"/acme/pay%09roll":                          "control",
	"/acme/app/%C0%AE%C0%AE/payroll":            "UTF-8",
	"/acme/payroll%EF%BC%8F2026":                "delimiter",
	"/acme/payroll#":                            "#",
	"/acme" + strings.Repeat("/a", maxSegments): "128 segments",
	"*": "slash",
	"/acme/" + strings.Repeat("a", MaxPathLength): "8 KiB",
}

func TestNoSpellingOfADeniedPathPasses(t *testing.T) {
	denyOnly := Rules{deny: gitRules.deny}
	for _, rules := range []Rules{gitRules, denyOnly} {
		for _, path := range deniedSpellings {
			verdict := rules.Request("GET", path)
			assert.False(t, verdict.Allowed, path)
			assert.Equal(t, "http.deny * /acme/payroll/**", verdict.Rule, path)
		}
		for path, cause := range ambiguousSpellings {
			verdict := rules.Request("GET", path)
			assert.False(t, verdict.Allowed, path)
			assert.Contains(t, verdict.Reason, cause, path)
		}
	}
}

func TestADenialCoversOtherSpellingsOfItsMethodAndRepository(t *testing.T) {
	rules := Rules{deny: patterns("GET /private", "POST /acme/app.git/**", "* /**/*.pem")}
	for _, request := range []string{"HEAD /private", "get /private", "POST /acme/app/git-receive-pack", "GET /a/b/KEY.PEM"} {
		method, path, _ := strings.Cut(request, " ")
		assert.False(t, rules.Request(method, path).Allowed, request)
	}
	assert.True(t, rules.Request("POST", "/private").Allowed)
}

func TestAnEncodedSlashWorksForNpmAndWhereThePatternHasOne(t *testing.T) {
	for pattern, path := range map[string]string{
		"GET /*":                              "/@types%2fnode",
		"GET /@types/*":                       "/@types%2Fnode",
		"GET /@types%2F*":                     "/@types%2fnode",
		"GET /**":                             "/%40types%2fnode/latest",
		"GET /api/v4/projects/acme%2Fapp/**":  "/api/v4/projects/acme%2fapp/issues",
		"GET /api/v4/projects/acme%2F*/hooks": "/api/v4/projects/acme%2Fapp/hooks",
	} {
		assert.True(t, Rules{allow: patterns(pattern)}.Request("GET", path).Allowed, "%s by %s", path, pattern)
	}
	assert.False(t, Rules{allow: patterns("GET /*")}.Request("GET", "/admin%2Fusers").Allowed)
	assert.False(t, Rules{deny: patterns("* /@corp/**")}.Request("GET", "/@corp%2fsecret").Allowed)
}

func TestTablesThatNameOneHostAreJoined(t *testing.T) {
	hosts := func(name string, port uint16) []policy.Destination {
		return []policy.Destination{{Name: name, Port: port}}
	}
	tables := []policy.HTTPRule{
		{Hosts: hosts("*.corp.test", 0), Deny: patterns("* /admin/**")},
		{Hosts: hosts("git.corp.test", 443), Allow: patterns("GET /**")},
		{Hosts: hosts("git.corp.test", 443), Allow: patterns("POST /search")},
		{Hosts: hosts("closed.corp.test", 443), Allow: patterns(), MCPTools: []string{}},
	}
	allows := func(host, method, path string) bool {
		rules, found := For(tables, egress.Target{Name: host, Port: 443})
		require.True(t, found)
		return rules.Request(method, path).Allowed
	}

	assert.True(t, allows("git.corp.test", "GET", "/app"))
	assert.True(t, allows("git.corp.test", "POST", "/search"))
	assert.False(t, allows("git.corp.test", "POST", "/app"))
	assert.False(t, allows("git.corp.test", "GET", "/admin"))
	assert.True(t, allows("wiki.corp.test", "POST", "/app"))
	assert.False(t, allows("closed.corp.test", "GET", "/"))

	closed, _ := For(tables, egress.Target{Name: "closed.corp.test", Port: 443})
	assert.False(t, closed.Tool("search").Allowed)
	_, found := For(tables, egress.Target{Name: "corp.test", Port: 443})
	assert.False(t, found)
}

func TestToolsAreMatchedWhole(t *testing.T) {
	rules := Rules{tools: []string{"search_*", "get_issue", "a?[b]"}}
	for tool, allowed := range map[string]bool{
		"search_code": true, "search_": true, "get_issue": true, "a?[b]": true,
		"get_issues": false, "Get_issue": false, "x_search_code": false, "axb": false, "": false,
	} {
		assert.Equal(t, allowed, rules.Tool(tool).Allowed, tool)
	}
	assert.True(t, rules.Request("GET", "/a/../b").Allowed, "paths are not judged without allow or deny")
}

// FuzzPath reads each path that passes as several kinds of server would.
func FuzzPath(f *testing.F) {
	for _, seed := range deniedSpellings {
		f.Add(seed)
	}
	for seed := range ambiguousSpellings {
		f.Add(seed)
	}
	f.Add("/acme/app/tree/a%2Fb;c")

	decode := func(text string) string {
		if decoded, err := url.PathUnescape(text); err == nil {
			return decoded
		}
		return text
	}
	dropParameters := func(text string) string {
		segments := strings.Split(text, "/")
		for i := range segments {
			segments[i], _, _ = strings.Cut(segments[i], ";")
		}
		return strings.Join(segments, "/")
	}

	f.Fuzz(func(t *testing.T, raw string) {
		if !gitRules.Request("GET", raw).Allowed {
			return
		}
		beforeQuery, _, _ := strings.Cut(decode(raw), "?")
		for _, read := range []string{
			decode(raw), decode(decode(raw)), decode(dropParameters(raw)), dropParameters(decode(raw)), beforeQuery,
			strings.ReplaceAll(decode(raw), `\`, "/"),
		} {
			served := path.Clean(read) + "/"
			require.True(t, strings.HasPrefix(served, "/acme/"), "%q is served as %q", raw, served)
			require.False(t, strings.HasPrefix(strings.ToLower(served), "/acme/payroll/"), "%q is served as %q", raw, served)
		}
	})
}
