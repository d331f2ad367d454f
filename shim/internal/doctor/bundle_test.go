package doctor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestTheWorkloadDependsOnTheBackendsCapabilities(t *testing.T) {
	const front = "the front binary"
	frontPath := filepath.Join(t.TempDir(), "front")
	require.NoError(t, os.WriteFile(frontPath, []byte(front), 0o600))

	for capabilities, want := range map[policy.Capabilities]string{
		{LinuxPrograms: true}:                    front,
		{LinuxPrograms: true, WasmModules: true}: front,
		{WasmModules: true}:                      emptyModule,
	} {
		got, err := trial{capabilities: capabilities, frontPath: frontPath}.workload()
		require.NoError(t, err)
		assert.Equal(t, want, string(got.executable), "%+v", capabilities)
	}
}

func TestTheTrialPolicyOffersOnlyTheBackendUnderTest(t *testing.T) {
	for _, backend := range []policy.Backend{
		{Name: policy.Runc},
		{Name: "kata", Shim: "/opt/containerd-shim-kata-v2", Isolation: policy.IsolationSandbox},
	} {
		text := trial{backend: backend, program: "/opt/program"}.policyText("/bundle/audit.jsonl")
		parsed, err := policy.Parse([]byte(text))
		require.NoError(t, err, text)
		assert.Equal(t, map[string][]string{"sandboxed": {backend.Name}}, parsed.Backends())
		assert.Equal(t, "/bundle/audit.jsonl", parsed.AuditPath())
	}
}
