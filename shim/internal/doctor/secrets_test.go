package doctor

import (
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestAnUnusableSecretFileOrCAFileIsAProblem(t *testing.T) {
	dir := t.TempDir()
	key := filepath.Join(dir, "key")
	roots := filepath.Join(dir, "ca.pem")
	p := policyWith(t, fmt.Sprintf(`network = { egress = "public", ca_file = %q }
secrets = [{ env = "KEY", hosts = "a.test", file = %q }, { env = "FROM_CLIENT", hosts = "a.test" }]`, roots, key))
	expect := func(want Status) {
		t.Helper()
		findings := examineSecretFiles(p)
		require.Len(t, findings, 2)
		for i, path := range []string{key, roots} {
			assert.Equal(t, want, findings[i].Status, path)
			assert.Equal(t, want == Problem, findings[i].Fix != "", path)
			assert.Contains(t, findings[i].Message, path)
			assert.NotContains(t, fmt.Sprint(findings[i]), "hunter2")
		}
	}
	expect(Problem)

	require.NoError(t, os.WriteFile(key, []byte("hunter2\nhunter2\n"), 0o600))
	require.NoError(t, os.WriteFile(roots, []byte("hunter2\n"), 0o600))
	expect(Problem)

	authority, err := secret.NewAuthority()
	require.NoError(t, err)
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: authority.Certificate})
	require.NoError(t, os.WriteFile(key, []byte("hunter2\n"), 0o600))
	require.NoError(t, os.WriteFile(roots, certificate, 0o600))
	expect(OK)

	for mode, want := range map[os.FileMode][]Status{
		0o644: {OK, OK}, 0o440: {OK, OK}, 0o660: {Warning, Problem}, 0o606: {Warning, Problem},
	} {
		require.NoError(t, errors.Join(os.Chmod(key, mode), os.Chmod(roots, mode)))
		for i, finding := range examineSecretFiles(p) {
			assert.Equal(t, want[i], finding.Status, mode)
			assert.Equal(t, want[i] != OK, strings.HasPrefix(finding.Fix, "run chmod go-w "+dir), mode)
		}
	}

	assert.Empty(t, examineSecretFiles(policy.Default()))
}
