package runc

import (
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	gorunc "github.com/containerd/go-runc"
	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

func TestNewWithDirs(t *testing.T) {
	run := filepath.Join(t.TempDir(), "run")
	b := NewWithDirs(backends.Dirs{Run: run}).(*backend)

	assert.NoDirExists(t, run)
	assert.Same(t, reaper.Default, gorunc.Monitor)
	// An upgraded shim must find the containers of the release before it here.
	assert.Equal(t, run+"/.runc/ns", b.client(&backends.Instance{Namespace: "ns"}).Root)
	assert.Equal(t, run+"/.bpf", b.bpfDir)
}
