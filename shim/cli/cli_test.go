package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	specDir  = "../../policy/testdata/specs/"
	auditLog = "../internal/audit/testdata/v1.jsonl"
)

func bulkhead(t *testing.T, args ...string) (stdout, stderr string, status int) {
	t.Setenv("BULKHEAD_POLICY", "")
	var out, errs bytes.Buffer
	status = run(t.Context(), args, &out, &errs, nil, newSignalHandling())
	return out.String(), errs.String(), status
}

func file(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestCheckGivesEachRealSpecsVerdict(t *testing.T) {
	table, err := os.ReadFile(specDir + "../verdicts.tsv")
	require.NoError(t, err)
	for _, row := range strings.Split(strings.TrimSuffix(string(table), "\n"), "\n")[1:] {
		name, checks, _ := strings.Cut(row, "\t")
		namespace := cmp.Or(map[string]string{"kub": "k8s.io", "cri": "k8s.io", "doc": "moby"}[name[:3]], "default")
		stdout, _, status := bulkhead(t, "check", "--offline", "--json", "--namespace", namespace, specDir+name)
		var report checkReport
		require.NoError(t, json.Unmarshal([]byte(stdout), &report))
		assert.Equal(t, checks == "", report.Admitted, name)
		assert.Equal(t, checks == "", status == 0, name)
		assert.NotNil(t, report.Violations, name)
		for _, v := range report.Violations {
			assert.Contains(t, checks, v.Check, name)
		}
	}
}

func TestCheckExplainsItsDecision(t *testing.T) {
	policy := file(t, "policy.toml", `version = 1
profiles.agent = { backends = ["runc", "gvisor"], traits = ["generated-code"] }
rules = [{ name = "agents", match.namespace = "default", profile = "agent" }]`)
	spec, err := os.ReadFile(specDir + "ctr-plain.json")
	require.NoError(t, err)
	stdout, _, status := bulkhead(t, "check", "--offline", "--policy", policy, filepath.Dir(file(t, "config.json", string(spec))))
	assert.Zero(t, status)
	for _, want := range []string{"admitted on gvisor", "agent, by the rule 'agents'", "generated-code needs a sandbox", "passed over  runc: trait generated-code", "dropped CAP_"} {
		assert.Contains(t, stdout, want)
	}
	_, stderr, _ := bulkhead(t, "check", "--offline", specDir+"kubelet-plain-app.json")
	assert.Contains(t, stderr, "pass --namespace k8s.io")
}

func TestExitStatuses(t *testing.T) {
	builtin, _, _ := bulkhead(t, "policy", "default")
	broken := file(t, "broken.toml", "version = 1\nprofile = 1\nrule = 2")
	for call, want := range map[string]int{
		"check --offline " + specDir + "ctr-plain.json":                           0,
		"check --offline " + specDir + "ctr-privileged.json":                      1,
		"check --offline /dev/zero":                                               1,
		"check --offline --policy " + broken + " " + specDir + "ctr-plain.json":   2,
		"check --offline --policy /no/such/file " + specDir + "ctr-plain.json":    2,
		"check --offline " + broken:                                               2,
		"check --offline " + file(t, "other.json", `{"name":"not a spec"}`):       2,
		"policy validate " + file(t, "default.toml", builtin):                     0,
		"policy validate " + file(t, "warned.toml", builtin+"[profiles.spare]\n"): 0,
		"policy validate " + broken:                                               2,
		"policy validate --json " + broken:                                        2,

		"check": 2, "check --bogus x": 2, "bogus": 2, "policy": 2, "policy bogus": 2, "policy validate /no/such/file": 2,
		"audit --event bogus": 2, "audit --file /no/such/file": 2, "--help": 0, "--version": 0, "completion bash": 0,
	} {
		stdout, stderr, status := bulkhead(t, strings.Fields(call)...)
		assert.Equal(t, want, status, call)
		assert.NotEmpty(t, stdout+stderr, call)
	}
	_, stderr, _ := bulkhead(t, "policy", "validate", broken)
	assert.Equal(t, broken+", line 2: error: unknown key profile; did you mean profiles?\n"+broken+", line 3: error: unknown key rule; did you mean rules?\n", stderr)
}

func TestAuditFilters(t *testing.T) {
	for filter, want := range map[string]int{
		"": 4, "bui": 3, "pause": 1, "--event admit,exit": 2, "--namespace k8s.io": 1, "--backend runc --event refuse": 0,
		"--profile trusted": 3, "--check namespace.host-network": 1, "--since 100000h": 4,
	} {
		stdout, _, status := bulkhead(t, append([]string{"audit", "--json", "--file", auditLog}, strings.Fields(filter)...)...)
		assert.Zero(t, status)
		assert.Equal(t, want, strings.Count(stdout, "\n"), filter)
	}
	stdout, _, _ := bulkhead(t, "audit", "--file", auditLog)
	assert.Contains(t, stdout, "code 137, out of memory")
	assert.Contains(t, stdout, "create sh?[2J", "a workload's text sends no control sequence")
}

func TestAStoryOfManyRecordsCountsWhatItDoesNotShow(t *testing.T) {
	var log strings.Builder
	add := func(id, fields string) {
		fmt.Fprintf(&log, `{"version":1,"namespace":"n","id":%q,%s}`+"\n", id, fields)
	}
	add("busy", `"event":"exec","pid":1,"program":"/bin/sh"`)
	const execs = 3 * maxPids
	for i := range execs {
		add("busy", fmt.Sprintf(`"event":"exec","pid":%d,"parent":1,"program":"/bin/true"`, i+2))
	}
	for i := range 100 {
		add("busy", fmt.Sprintf(`"event":"exec","pid":%d,"parent":1,"program":"/bin/%[1]d"`, execs+2+i))
		add("busy", `"event":"exec-exit","exit_code":0`)
	}
	add("busy", `"event":"exit","exit_code":3,"missed":2`)
	const runs = maxHeld/storyOverhead + 10
	for range runs {
		add("restarted", `"event":"admit","request":"create"`)
		add("restarted", `"event":"exit","exit_code":1`)
	}
	path := file(t, "audit.jsonl", log.String())

	stdout, _, _ := bulkhead(t, "audit", "--file", path, "busy")
	for _, want := range []string{
		fmt.Sprintf("\n      /bin/true  (%d times)\n", execs), "\n    and 62 more\n", "60 more exec-exit records",
		"2 earlier records could not be written", "code 3",
	} {
		assert.Contains(t, stdout, want)
	}
	stdout, _, _ = bulkhead(t, "audit", "--file", path, "restarted")
	assert.Equal(t, []int{runs, runs - 1}, []int{strings.Count(stdout, "code 1"), strings.Count(stdout, "\n\n")})
}

func TestTheAllowListCountsOnlyEgressRecordsAsDropped(t *testing.T) {
	path := file(t, "audit.jsonl", `{"event":"dropped","dropped":9}`+"\n"+`{"event":"egress","allow":["b:1","a:1"],"dropped":2}`+"\n")
	stdout, stderr, _ := bulkhead(t, "audit", "--file", path, "--allow-list", "--json")
	assert.Equal(t, `{"allow":["a:1","b:1"],"dropped":2}`+"\n", stdout+stderr)
}
