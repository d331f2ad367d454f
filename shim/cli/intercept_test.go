package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	testKey = "hunter2-hunter2-hunter2"

	interceptingProfile = `network.egress = "allowlist"
network.allow = ["git.a.example", "mcp.b.example:443", "api.c.example", "plain.example:443"]
secrets = [{ env = "TOKEN", hosts = ["git.a.example:443", "api.c.example"] }]
http = [
  { hosts = "git.a.example", allow = ["GET /acme/**"], deny = ["* /acme/payroll/**"] },
  { hosts = "mcp.b.example:443", allow = ["POST /mcp"], mcp_tools = ["search_*"] },
  { hosts = "unlisted.example:443", allow = [] },
]`
)

// startIntercepting starts the sandbox "agent", whose client gives it a key.
func startIntercepting(t *testing.T, settings ...string) fakeHost {
	h := newFakeHost(t)
	h.WritePolicy(append(settings, interceptingProfile)...)
	h.start("agent", func(spec *specs.Spec) { spec.Process.Env = append(spec.Process.Env, "TOKEN="+testKey) })
	return h
}

func TestNetworkCheckJudgesARequest(t *testing.T) {
	h := startIntercepting(t)
	for _, c := range []struct {
		status             int
		line, want, absent string
	}{
		{0, "https://git.a.example/acme/x?q=1", "GET git.a.example:443/acme/x is allowed: http.allow has GET /acme/**", "q=1"},
		{0, "git+https://ann:s3cret@git.a.example/acme", "the real value of TOKEN", "s3cret"},
		{0, "http://api.c.example/acme", "it gets no secret", "TLS is terminated"},
		{0, "git.a.example:443", "give a URL to check one", "GET"},
		{0, "https://api.c.example//any/../path", "its TLS is terminated", "http.allow"},
		{0, "https://plain.example", "its TLS is not terminated", "TOKEN"},
		{0, "--tool search_code https://mcp.b.example/mcp", "http.mcp_tools has search_*", "TOKEN"},
		{0, "--method post https://mcp.b.example/mcp", "check one with --tool", "fix"},
		{1, "https://git.a.example", `fix: add "GET /" to allow in the http table for git.a.example:443`, "TOKEN"},
		{1, "--method POST http://git.a.example/acme/x", "no entry of http.allow covers it", "TOKEN"},
		{1, "https://git.a.example/acme/%50ayroll/x", `fix: remove "* /acme/payroll/**" from deny`, "/Payroll"},
		{1, "https://git.a.example/acme/x/%2e%2e/payroll", "ambiguous", "fix"},
		{1, "https://git.a.example/acme/100%", "starts no escape", "fix"},
		{1, "https://git.a.example/*", "no entry of http.allow", "fix"},
		{1, "https://git.a.example/acme/x?a=1&_method=DELETE#b", `it asks to be taken for "DELETE"`, "fix"},
		{1, "--method CONNECT https://api.c.example", "CONNECT would open a tunnel", "TOKEN"},
		{1, "--method POST wss://mcp.b.example/mcp", "opens a WebSocket", "fix"},
		{0, "wss://git.a.example/acme/x#?_method=DELETE", "http.allow has GET /acme/**", "fix"},
		{0, "--method CONNECT https://plain.example", "its TLS is not terminated", "tunnel"},
		{1, "ssh://git.a.example/acme/x", "only HTTP and HTTPS may use it", "fix"},
		{1, "--tool delete https://mcp.b.example/mcp", `fix: add "delete" to mcp_tools`, "to allow"},
		{1, "--tool search_code --method PUT https://mcp.b.example/mcp", "no entry of http.allow", "mcp_tools"},
		{1, "https://unlisted.example", "unlisted.example:443 is blocked: no entry covers it", "http"},
		{2, "--method POST git.a.example", "need an HTTP URL", "allowed"},
		{2, "--method * https://git.a.example", "is not an HTTP method", "allowed"},
	} {
		for _, subject := range []string{"agent ", "--profile sandboxed "} {
			output := h.expect(c.status, "network check "+subject+c.line)
			assert.Contains(t, output, c.want)
			assert.NotContains(t, output, c.absent)
		}
	}

	assert.JSONEq(t, `{"allowed": true, "destination": "git.a.example:443", "reason": "http.allow has GET /acme/**",
		"entry": "git.a.example", "source": "network.allow", "fixes": [], "terminated": true, "secrets": ["TOKEN"],
		"method": "GET", "path": "/acme/%78", "rule": "http.allow GET /acme/**"}`,
		h.expect(0, "network check --json agent https://git.a.example/acme/%78"))
}

func TestNetworkCheckPassesARequestThatAuditModeOnlyRecords(t *testing.T) {
	h := startIntercepting(t, "mode = 'audit'")
	const line = "network check --profile sandboxed --method DELETE https://git.a.example/acme"
	assert.Contains(t, h.expect(0, line), "is allowed only by audit mode: no entry of http.allow covers it")
	assert.Contains(t, h.expect(0, line+" --json"), `"would_block": true`)
	assert.Contains(t, h.expect(0, "network show agent"), `allow = ["GET /acme/**"] (audit mode)`)
}

func TestNetworkShowListsSecretsAndHTTPRules(t *testing.T) {
	h := startIntercepting(t)
	shown := h.expect(0, "network show agent")
	assert.Regexp(t, `secret +TOKEN, for git.a.example:443, api.c.example\n`, shown)
	assert.Contains(t, shown, `git.a.example has deny = ["* /acme/payroll/**"]`+"\n")
	assert.Contains(t, shown, "unlisted.example:443 has allow = []\n")

	text := h.expect(0, "network show --json agent")
	var report map[string]json.RawMessage
	require.NoError(t, json.Unmarshal([]byte(text), &report))
	assert.JSONEq(t, `[{"env": "TOKEN", "hosts": ["git.a.example:443", "api.c.example"]}]`, string(report["secrets"]))
	assert.JSONEq(t, `[{"hosts": ["git.a.example"], "allow": ["GET /acme/**"], "deny": ["* /acme/payroll/**"]},
		{"hosts": ["mcp.b.example:443"], "allow": ["POST /mcp"], "mcp_tools": ["search_*"]},
		{"hosts": ["unlisted.example:443"], "allow": []}]`, string(report["http"]))
	assert.NotContains(t, shown+text, testKey)
}

func TestAGrantThatOpensAWayRoundAnHTTPRuleSaysSo(t *testing.T) {
	h := startIntercepting(t)
	assert.Contains(t, h.expect(0, "network allow agent mcp.b.example:8080"), "rules for mcp.b.example:443, by another port")
	assert.Contains(t, h.expect(0, "network allow agent *.a.example"), "by another name")
	assert.Contains(t, h.expect(0, "network allow --json agent 192.0.2.1"), "by an address")
	h.expect(0, "network allow agent 93.184.216.34")
	assert.Contains(t, h.expect(0, "network check agent https://93.184.216.34/x"), "check that host by its name")
	assert.NotContains(t, h.expect(0, "network allow agent pypi.example:443"), "note")
	assert.NotContains(t, h.expect(0, "network revoke agent mcp.b.example:8080"), "way round")
}

func TestCheckTreatsSecretsAsTheShimDoes(t *testing.T) {
	h := newFakeHost(t)
	dir := t.TempDir()
	key := filepath.Join(dir, "key")
	settings := fmt.Sprintf(`network.egress = "public"
secrets = [{ env = "TOKEN", hosts = "a.example" }, { env = "KEY", hosts = "a.example", file = %q }]`, key)
	h.WritePolicy(settings)
	bundleWith := func(id, token string) string {
		return h.Request(id, func(spec *specs.Spec) { spec.Process.Env = append(spec.Process.Env, "TOKEN="+token) }).GetBundle()
	}
	bundle := bundleWith("agent", testKey)

	offline := h.expect(0, "check --offline "+bundle)
	for _, line := range []string{"secret: KEY, for a.example", "put a placeholder in TOKEN, KEY", "the sandbox's CA"} {
		assert.Contains(t, offline, line)
	}
	assert.NotContains(t, offline, testKey)
	assert.Contains(t, h.expect(1, "check --offline "+bundleWith("other", "a\nb")), "[secret.invalid]: the value of TOKEN")
	assert.Contains(t, h.expect(1, "check "+bundle), "[secret.invalid]: the file of secret KEY")

	require.NoError(t, os.WriteFile(key, []byte("another-key\n"), 0o600))
	assert.Contains(t, h.expect(0, "check "+bundle), "put a placeholder in TOKEN, KEY")

	h.WritePolicy(settings, fmt.Sprintf("network.ca_file = %q", filepath.Join(dir, "missing")))
	assert.Contains(t, h.expect(1, "check "+bundle), "network.ca_file cannot be read")
	h.expect(0, "check --offline "+bundle)
}

func TestHTTPRecordsAreShownAloneAndInASummary(t *testing.T) {
	const request = `"event":"http","host":"a.test","port":443,"path":"/x",`
	var log logBuilder
	for _, status := range []int{200, 200, 404} {
		log.add("web", request+`"action":"allowed","method":"GET","status":%d,"rule":"http.allow GET /*","secrets":["KEY"]`,
			status)
	}
	log.add("web", request+`"action":"blocked","method":"POST","status":200,"rule":"http.mcp_tools","tools":["a, b\u001b"]`)
	log.add("web", `"event":"http","action":"placeholder","host":"2001:db8::1","port":80,"secrets":["KEY"],"detail":"no TLS"`)
	log.add("web", `"event":"http","action":"unrecorded","dropped":7`)
	log.add("web", `"event":"egress","action":"blocked","allow":["b.test:443"]`)
	path := writeTempFile(t, "audit.jsonl", log.String())

	const (
		allowed     = "allowed GET a.test:443/x, status 200, secret KEY, by http.allow GET /*"
		notFound    = "allowed GET a.test:443/x, status 404, secret KEY, by http.allow GET /*"
		blocked     = `blocked POST a.test:443/x, status 200, tool "a, b\x1b", by http.mcp_tools`
		placeholder = "placeholder [2001:db8::1]:80, secret KEY: no TLS"
	)
	stdout, _, _ := runBulkhead(t, "audit", "--file", path, "--event", "http")
	assert.Equal(t, 6, strings.Count(stdout, "\n"))
	for _, line := range []string{allowed, blocked, placeholder, "unrecorded (7 earlier requests were not recorded)"} {
		assert.Contains(t, stdout, "  "+line+"\n")
	}

	stdout, _, _ = runBulkhead(t, "audit", "--file", path, "web")
	assert.Contains(t, stdout, "  requests\n    "+allowed+"  (2 times)\n    "+notFound+"\n"+
		"  denials and rules\n    "+blocked+"\n    "+placeholder+"\n")
	assert.Contains(t, stdout, "7 events could not be logged")

	stdout, stderr, _ := runBulkhead(t, "audit", "--file", path, "--allow-list", "--json")
	assert.JSONEq(t, `{"allow":["b.test:443"],"dropped":0}`, stdout)
	assert.Empty(t, stderr)
}

func TestAnHTTPRecordNamesItsRuleOnce(t *testing.T) {
	for _, c := range [][3]string{
		{"http.deny * /a/**", "http.deny has * /a/**", ""},
		{"http.deny PUT /a", `it asks to be taken for "PUT", and http.deny has PUT /a`, `it asks to be taken for "PUT"`},
		{"http.allow", "no entry of http.allow covers it", "no entry covers it"},
		{"http.allow", "http.allow cannot judge an ambiguous path", "it cannot judge an ambiguous path"},
		{"", "no TLS", "no TLS"},
	} {
		assert.Equal(t, c[2], withoutRule(c[1], c[0]))
	}
}
