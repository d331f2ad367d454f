package policy_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const sample = `version = 1
default_profile = "agent"
audit.path = "/var/log/audit.jsonl"

[profiles.agent]
backends = ["gvisor", "firecracker"]
traits = ["generated-code"]
rootfs = "ephemeral"
mounts.allow = ["/srv/work"]
network.egress = "allowlist"
network.allow = ["pypi.org:443", "*.pythonhosted.org:443", "10.0.5.0/24:5432", "[2001:db8::1]:443", "2001:db8::/32"]
network.resolvers = ["10.96.0.10"]
limits = { memory = "2GiB", cpus = 2, pids = 512, lifetime = "1h" }
monitor.events = ["exec", "connect"]

[profiles.trusted]
backends = ["runc", "kata"]
waive = ["namespace.host-network"]
mode = "enforce"

[[rules]]
name = "release builds"
match = { namespace = "ci" }
profile = "trusted"

[backends.kata]
shim = "io.containerd.kata.v2"
isolation = "vm"
`

func parse(t testing.TB, text string) *policy.Policy {
	p, err := policy.Parse([]byte(text))
	require.NoError(t, err)
	return p
}

func TestTheDefaultTextIsTheDefaultPolicy(t *testing.T) {
	written, builtin := parse(t, policy.DefaultText), policy.Default()
	assert.Equal(t, builtin.Backends(), written.Backends())
	assert.Equal(t, builtin.AuditPath(), written.AuditPath())
	assert.Equal(t, admit(t, builtin, "ctr-plain").Fingerprint(), admit(t, written, "ctr-plain").Fingerprint())
	assert.Empty(t, written.Warnings())
	// So is its commented example, once it is uncommented.
	uncommented := regexp.MustCompile(`(?m)^# (\[|[a-z.]+ = )`).ReplaceAllString(policy.DefaultText, "$1")
	assert.Len(t, parse(t, uncommented).Backends(), 2)
}

func encoded(t *testing.T, e encoding.Encoding, text string) string {
	text, err := e.NewEncoder().String(text)
	require.NoError(t, err)
	return text
}

func TestAPolicyMeansTheSameHoweverItIsSaved(t *testing.T) {
	replaced := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(sample) }
	want := parse(t, sample)
	for name, text := range map[string]string{
		"BOM":      "\ufeff" + sample,
		"CRLF":     replaced("\n", "\r\n"),
		"CR":       replaced("\n", "\r"),
		"UTF-16LE": encoded(t, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), replaced("\n", "\r\n")),
		"UTF-16BE": encoded(t, unicode.UTF16(unicode.BigEndian, unicode.UseBOM), sample),
		"case": replaced(`"gvisor"`, `"gVisor"`, "ephemeral", "Ephemeral", `= "trusted"`, `= "Trusted"`,
			"pypi", "PyPI", "rootfs", "RootFS"),
		"spaces": replaced(`["`, `[" `, `"]`, ` "]`, `"ci"`, `" ci "`, "2GiB", "2 GiB"),
		"quotes": replaced("= 1", `= "1"`, "512", `"512"`, `["generated-code"]`, `"generated-code"`,
			"cpus = 2", `cpus = "2000m"`),
	} {
		assert.Equal(t, want, parse(t, text), name)
	}
}

func TestAnUnsupportedEncodingIsNamedAsTheCause(t *testing.T) {
	utf16 := encoded(t, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), sample)
	for name, text := range map[string]string{
		"Latin-1 in a path":       strings.Replace(sample, "/srv/work", "/srv/caf\xe9", 1),
		"Latin-1 in a comment":    "# caf\xe9\n" + sample,
		"UTF-16LE with no BOM":    utf16[2:],
		"UTF-16BE with no BOM":    encoded(t, unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM), sample),
		"UTF-16 cut short":        utf16[:len(utf16)-1],
		"UTF-16 cut in a comment": utf16 + "#\x00x",
		"UTF-32":                  encoded(t, utf32.UTF32(utf32.LittleEndian, utf32.UseBOM), sample),
	} {
		_, err := policy.Parse([]byte(text))
		assert.ErrorContains(t, err, "save it as UTF-8", name)
	}
}

func TestUnits(t *testing.T) {
	for text, want := range map[string]policy.Limits{
		`memory = "2GB"`:      {Memory: 2e9},
		`memory = "2G"`:       {Memory: 2e9},
		`memory = "2Gi"`:      {Memory: 2 << 30},
		`memory = "1.5gib"`:   {Memory: 3 << 29},
		`memory = "512m"`:     {Memory: 512e6},
		`memory = 8_388_608`:  {Memory: 8 << 20},
		`cpus = 0.5`:          {CPUs: 0.5},
		`lifetime = "1H 30m"`: {Lifetime: 90 * time.Minute},
		`lifetime = "2d"`:     {Lifetime: 48 * time.Hour},

		"lifetime = '1h'\nlimits.grace = '30s'": {Lifetime: time.Hour, Grace: 30 * time.Second},
	} {
		assert.Equal(t, want, admit(t, withProfile(t, "limits."+text), "ctr-plain").Limits, text)
	}
}

func TestAMistakeIsReportedWithItsLineAndAFix(t *testing.T) {
	for _, c := range []struct{ from, to, want string }{
		{"version = 1", "", "line 1: version is missing; start the file with version = 1"},
		{"version = 1", "version = 2", "line 1: version 2 is not one that this bulkhead reads"},
		{`= "agent"`, `= "agnet"`, "line 2: there is no profile agnet; did you mean agent?"},
		{`= "agent"`, `= ""`, "line 2: default_profile is empty"},
		{"version = 1", "```toml\nversion = 1", "remove the Markdown code fence"},
		{"/var/log/audit", "audit", "line 3: path: audit.jsonl is not an absolute path"},
		{`backends = ["gvisor"`, `backend = ["gvisor"`, "line 6: unknown key backend; did you mean backends?"},
		{`["gvisor", "firecracker"]`, "[\n'gvisor',\n'firecraker',\n]",
			"line 8: unknown value firecraker for backends; did you mean firecracker?"},
		{`["gvisor", "firecracker"]`, "[]", "line 6: backends is empty"},
		{`"ephemeral"`, `“ephemeral”`, "line 8: "},
		{`"ephemeral"`, `“ephemeral”`, "replace the curly quotes"},
		{`rootfs = "ephemeral"`, "rootfs = 'ephemeral'\nRootfs = 'persistent'", "line 9: Rootfs is already set on line 8"},
		{`rootfs = "ephemeral"`, "rootfs = 'ephemeral'\nrootfs = 'persistent'", "line 9: rootfs is already set on line 8"},
		{"/srv/work", "/srv/**", "line 9: allow: /srv/** has **"},
		{"mounts.allow", "mounts", "line 9: mounts is a table"},
		{"pypi.org:443", "https://pypi.org/simple", "line 11: allow: https://pypi.org/simple is not a destination"},
		{"pypi.org:443", "10.0.0.256", "line 11: allow: 10.0.0.256 is not a destination"},
		{`"2GiB"`, "2GiB", "line 13: "},
		{`"2GiB"`, "512", "line 13: memory: 512 is less than 4MiB; give it a unit"},
		{`"2GiB"`, `"1,5GiB"`, "line 13: memory: 1,5GiB is not a size"},
		{"pids = 512", "pid = 512", "line 13: unknown key pid; did you mean pids?"},
		{`"1h"`, "60", "line 13: lifetime: 60 is not a length of time"},
		{`"1h"`, `"1h", grace = 30`, "line 13: grace: 30 is not a length of time"},
		{`"1h"`, `"1h", grace = "60m"`, "line 13: grace is 1h0m0s and lifetime is 1h0m0s"},
		{"lifetime", "grace", "line 13: grace counts back from the end of lifetime, which is not set"},
		{`"ephemeral"`, `"share"`, "line 8: unknown value share for rootfs; did you mean shared?"},
		{`rootfs = "ephemeral"`, `setuid = "sudo"`, "line 8: unknown value sudo for setuid"},
		{"[profiles.trusted]", "[profiles.agent]", "line 16: agent is already set on line 5"},
		{"host-network", "hostnetwork",
			"line 18: unknown value namespace.hostnetwork for waive; did you mean namespace.host-network?"},
		{"namespace.host-network", "floor.mounts", "line 18: floor.mounts cannot be waived"},
		{`mode = "enforce"`, `default_profile = "x"`, "line 19: default_profile is inside the table trusted; move it above"},
		{"[[rules]]", "[rules]", "line 21: rules is a list; start each rule with [[rules]]"},
		{`match = { namespace = "ci" }`, "", "line 21: release builds has nothing to match"},
		{`namespace = "ci"`, `namespace = "c["`, "line 23: namespace: c[ is not a glob"},
		{`isolation = "vm"`, `isolation = "hardware"`,
			"line 28: unknown value hardware for isolation; use one of container, sandbox, vm"},
		{"version = 1", "version = 1\n#" + strings.Repeat("x", policy.MaxPolicySize), "larger than the limit"},
	} {
		_, err := policy.Parse([]byte(strings.Replace(sample, c.from, c.to, 1)))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestWarnings(t *testing.T) {
	const profiles = "[profiles.loose]\nbackends = ['runc']\n[profiles.strict]\ntraits = ['generated-code']\n"
	rule := func(match, profile string) string {
		return fmt.Sprintf("[[rules]]\nmatch = { %s }\nprofile = '%s'\n", match, profile)
	}
	both := func(first, second string) string { return profiles + rule(first, "loose") + rule(second, "strict") }
	const ci = "namespace = 'ci'"
	for _, c := range []struct{ text, want string }{
		{both(ci, "annotations.a = 'b'"), ""},
		{both("namespace = 'ci', runtime = '*'", "namespace = 'c*'"), ""},
		{both("annotations.a = 'b'", "namespace = 'x'"),
			"line 7: rule 1 grants more than the default profile (weaker isolation)"},
		{both("runtime = '*-fast.v1', namespace = '*'", "namespace = 'x'"), "line 7: rule 1 grants more"},
		{both("namespace = 'c*'", "namespace = 'ci*', annotations.a = 'b'"),
			"line 10: rule 2 can never match: rule 1 on line 7 matches all that it does"},
		{both(ci, "namespace = 'x', pod_namespace = 'y'"),
			"line 10: rule 2 can never match: pods are in the containerd namespace k8s.io"},
		{both(ci, "namespace = 'a, b'"), "line 10: rule 2 can never match"},
		{both(ci, "runtime = 'bulkhead'"), "line 10: rule 2 can never match: runtime is a whole runtime name"},
		{both(ci, "annotations.io.bulkhead.profile = 'x'"),
			"line 10: rule 2 can never match: a workload with the unknown annotation"},

		{"[profiles.spare]", "line 3: no rule uses profile spare"},
		{"backends = ['gvisor']\ntraits = 'multi-tenant'", "line 2: no backend of profile sandboxed gives the vm isolation"},
		{"setuid = true", ""},
		{"setuid = true\ntraits = 'generated-code'", "line 2: setuid has no effect in profile sandboxed, because the trait"},
		{"setuid = true\nbackends = ['runc']", "line 2: setuid has no effect in profile sandboxed, because only gvisor"},
		{"setuid = true\ntraits = 'multi-tenant'", "line 2: setuid has no effect in profile sandboxed, because only gvisor"},
		{"[profiles.sudo]\nsetuid = true\n" + rule("runtime = '*-sudo.v1'", "sudo"), "(setuid programs)"},
		{"network.allow = ['pypi.org']", "line 2: network.allow has no effect"},
		{"mounts.allow = ['/etc/app']", "line 2: mounts.allow lists /etc/app"},
	} {
		warnings := withProfile(t, c.text).Warnings()
		if c.want == "" {
			assert.Empty(t, warnings, c.text)
		} else if assert.Len(t, warnings, 1, c.text) {
			assert.Contains(t, warnings[0].String(), c.want)
		}
	}
}

func TestContribPoliciesAreCleanAndAdmitAnOrdinaryContainer(t *testing.T) {
	paths, _ := filepath.Glob("../contrib/policies/*.toml")
	require.NotEmpty(t, paths)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		p := parse(t, string(text))
		assert.Empty(t, p.Warnings(), path)
		for _, name := range []string{"nerdctl-volume", "docker26-plain", "kubelet-volumes-app"} {
			assert.Empty(t, admit(t, p, name).Violations, "%s: %s", path, name)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(policy.DefaultText))
	f.Add([]byte("version=1\nrules=[{match={annotations={a.b=['*']}},profile='sandboxed'}]\n[[a.b]]\n[a.b.c]"))
	r := request(f, "kubelet-plain-app")
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := policy.Parse(data)
		if err != nil {
			invalid, ok := errors.AsType[*policy.ParseError](err)
			require.True(t, ok)
			require.Positive(t, invalid.Problems[0].Line)
			require.NotContains(t, err.Error(), "\n")
			return
		}
		p.Warnings()
		d := p.Admit(r)
		require.Equal(t, d.Admitted(), d.Spec != nil)
	})
}
