package doctor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func policyWith(t *testing.T, settings string) *policy.Policy {
	p, err := policy.Parse([]byte("version = 1\n[profiles.sandboxed]\n" + settings))
	require.NoError(t, err)
	return p
}

func TestAnUnreadableProxyAuthFileIsAProblem(t *testing.T) {
	dir := t.TempDir()
	valid := filepath.Join(dir, "auth")
	require.NoError(t, os.WriteFile(valid, []byte("agent:hunter2\n"), 0o600))

	for path, want := range map[string]Status{valid: OK, dir: Problem, filepath.Join(dir, "missing"): Problem} {
		p := policyWith(t, "network = { egress = 'public', proxy = 'http://proxy.test', proxy_auth_file = '"+path+"' }")
		findings := examineProxyAuthFiles(p)
		require.Len(t, findings, 1)
		assert.Equal(t, want, findings[0].Status, path)
		assert.Contains(t, findings[0].Message, path)
		assert.NotContains(t, findings[0].Message, "hunter2")
	}
	assert.Empty(t, examineProxyAuthFiles(policy.Default()))
}
