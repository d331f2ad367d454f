package oci

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestFindPrefersThePolicyThenPATHThenTheFallback(t *testing.T) {
	onPath := t.TempDir()
	fallback := t.TempDir()
	t.Setenv("PATH", onPath)
	install := func(dir string) string {
		program := filepath.Join(dir, "runtime")
		require.NoError(t, os.WriteFile(program, nil, 0o700))
		return program
	}
	find := func(path string) string {
		program, problem := Find(policy.Backend{Name: "b", Path: path}, "runtime", "install it", fallback)
		return program + problem
	}

	assert.Equal(t, "runtime is not on containerd's PATH; install it", find(""))

	packaged := install(fallback)
	assert.Equal(t, packaged, find(""))

	own := install(onPath)
	assert.Equal(t, own, find(""))
	assert.Equal(t, packaged, find(packaged))
	assert.Contains(t, find(packaged+"-missing"), "correct backends.b.path in the policy, or install it")
}

func TestExplainUsesTheRuntimesLastError(t *testing.T) {
	errorLog, err := NewTempErrorLog(t.TempDir())
	require.NoError(t, err)
	exitErr := errors.New("exit status 1")

	assert.NoError(t, errorLog.Explain("exec", nil))
	assert.EqualError(t, errorLog.Explain("exec", exitErr), "OCI runtime exec failed: exit status 1")

	const entries = `{"level":"error","msg":"first"}
not JSON
{"level":"fatal","msg":"last\n"}
{"level":"warning","msg":"ignored"}`
	require.NoError(t, os.WriteFile(string(errorLog), []byte(entries), 0o600))
	assert.EqualError(t, errorLog.Explain("exec", exitErr), "OCI runtime exec failed: last")

	errorLog.RemoveTemp()
	assert.NoDirExists(t, errorLog.Sibling("."))
}
