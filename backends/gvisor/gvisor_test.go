package gvisor

import (
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/stretchr/testify/assert"
	"gvisor.dev/gvisor/pkg/shim/v1/runsccmd"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

func TestNewWithDirs(t *testing.T) {
	b := NewWithDirs(backends.Dirs{Run: "/elsewhere"}).(*backend)
	assert.Same(t, reaper.Default, runsccmd.Monitor.(*runsccmd.LogMonitor).Next)

	// An upgraded shim must find the sandboxes of the release before it here.
	sum := sha256.Sum256([]byte("ns/pod"))
	inst := &backends.Instance{Namespace: "ns", ID: "container", SandboxID: "pod"}
	assert.Equal(t, fmt.Sprintf("/elsewhere/.g/%x", sum[:7]), b.client(inst).Root)
}
