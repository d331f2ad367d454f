package admission

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// specDir holds specs that were captured from real clients.
const specDir = "../../../policy/testdata/specs/"

// testPolicy names a program for gVisor that every host has. Nothing is ever run.
const testPolicy = "version = 1\nbackends.gvisor.path = '/bin/sh'\n"

func newTestAdmitter(t testing.TB, policyText string) *Admitter {
	parsed, err := policy.Parse([]byte(policyText))
	require.NoError(t, err)
	dirs := backends.Dirs{Run: t.TempDir(), Cache: t.TempDir()}
	return &Admitter{
		Policy:   Policy{Policy: parsed},
		Backends: []backends.Backend{gvisor.NewWithDirs(dirs)},
		Store:    state.NewStore(dirs),
	}
}

// tempDir returns a temporary directory whose path has no symlink.
func tempDir(t testing.TB) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	return dir
}
