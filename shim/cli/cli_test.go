package cli

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

const specDir = "../../policy/testdata/specs/"

// runBulkhead runs the command in this process, with no backends and with empty run and cache directories.
func runBulkhead(t *testing.T, args ...string) (stdout, stderr string, status int) {
	t.Helper()
	t.Setenv("BULKHEAD_POLICY", "")
	deps := dependencies{
		dirs:    backends.Dirs{Run: t.TempDir(), Cache: t.TempDir()},
		signals: newSignalHandler(),
	}

	var outBuffer, errBuffer bytes.Buffer
	status = run(t.Context(), args, &outBuffer, &errBuffer, deps)
	return outBuffer.String(), errBuffer.String(), status
}

func writeTempFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// namespaceOf returns the containerd namespace of the client that a stored spec is named after.
func namespaceOf(spec string) string {
	switch {
	case strings.HasPrefix(spec, "kube"), strings.HasPrefix(spec, "cri"):
		return "k8s.io"
	case strings.HasPrefix(spec, "docker"):
		return "moby"
	}
	return "default"
}

func TestCheckGivesTheExpectedVerdictForEachStoredSpec(t *testing.T) {
	table, err := os.ReadFile(specDir + "../verdicts.tsv")
	require.NoError(t, err)
	rows := strings.Split(strings.TrimSuffix(string(table), "\n"), "\n")

	for _, row := range rows[1:] {
		name, failedChecks, _ := strings.Cut(row, "\t")
		stdout, _, status := runBulkhead(t, "check", "--offline", "--json", "-n", namespaceOf(name), specDir+name)

		var report checkReport
		require.NoError(t, json.Unmarshal([]byte(stdout), &report))
		wantAdmitted := failedChecks == ""
		assert.Equal(t, wantAdmitted, report.Admitted, name)
		assert.Equal(t, wantAdmitted, status == 0, name)
		assert.NotNil(t, report.Violations, name)
		for _, v := range report.Violations {
			assert.Contains(t, failedChecks, v.Check, name)
		}
	}
}

func TestCheckExplainsItsDecision(t *testing.T) {
	policy := writeTempFile(t, "policy.toml", `version = 1
profiles.agent = { backends = ["runc", "gvisor"], traits = ["generated-code"] }
rules = [{ name = "agents", match.namespace = "default", profile = "agent" }]`)
	spec, err := os.ReadFile(specDir + "ctr-plain.json")
	require.NoError(t, err)
	bundle := filepath.Dir(writeTempFile(t, "config.json", string(spec)))

	stdout, _, status := runBulkhead(t, "check", "--offline", "--policy", policy, bundle)
	assert.Zero(t, status)
	assert.Contains(t, stdout, "admitted on gvisor")
	assert.Contains(t, stdout, "agent, by the rule 'agents'")
	assert.Contains(t, stdout, "generated-code needs a sandbox")
	assert.Contains(t, stdout, "passed over  runc: trait generated-code")
	assert.Contains(t, stdout, "dropped CAP_")
}

func TestCheckSuggestsTheNamespaceOfARefusedSpec(t *testing.T) {
	_, stderr, _ := runBulkhead(t, "check", "--offline", specDir+"kubelet-plain-app.json")
	assert.Contains(t, stderr, "pass --namespace k8s.io")
}

const misspeltPolicy = "version = 1\nprofile = 1\nrule = 2"

func TestExitStatuses(t *testing.T) {
	builtin, _, _ := runBulkhead(t, "policy", "default")
	valid := writeTempFile(t, "default.toml", builtin)
	withWarning := writeTempFile(t, "warned.toml", builtin+"[profiles.spare]\n")
	invalid := writeTempFile(t, "broken.toml", misspeltPolicy)
	notASpec := writeTempFile(t, "other.json", `{"name":"not a spec"}`)
	const plainSpec = specDir + "ctr-plain.json"

	commandsByStatus := map[int][]string{
		0: {
			"--help",
			"--version",
			"completion bash",
			"check --offline " + plainSpec,
			"policy validate " + valid,
			"policy validate " + withWarning,
		},
		1: {
			"check --offline " + specDir + "ctr-privileged.json",
			"check --offline /dev/zero",
		},
		2: {
			"bogus",
			"check",
			"check --bogus x",
			"check --offline --policy " + invalid + " " + plainSpec,
			"check --offline --policy /no/such/file " + plainSpec,
			"check --offline " + invalid,
			"check --offline " + notASpec,
			"policy",
			"policy bogus",
			"policy validate " + invalid,
			"policy validate --json " + invalid,
			"policy validate /no/such/file",
			"audit --event bogus",
			"audit --file /no/such/file",
		},
	}
	for want, commands := range commandsByStatus {
		for _, command := range commands {
			stdout, stderr, status := runBulkhead(t, strings.Fields(command)...)
			assert.Equal(t, want, status, command)
			assert.NotEmpty(t, stdout+stderr, command)
		}
	}
}

func TestPolicyValidateReportsEachErrorWithItsLine(t *testing.T) {
	path := writeTempFile(t, "broken.toml", misspeltPolicy)
	_, stderr, _ := runBulkhead(t, "policy", "validate", path)

	want := path + ", line 2: error: unknown key profile; did you mean profiles?\n" +
		path + ", line 3: error: unknown key rule; did you mean rules?\n"
	assert.Equal(t, want, stderr)
}
