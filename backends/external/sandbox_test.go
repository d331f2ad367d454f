package external

import (
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

func TestSandboxMembers(t *testing.T) {
	run := t.TempDir()
	b := NewWithDirs(backends.Dirs{Run: run}).(*backend)
	join := func(id string) *container {
		inst := backends.Instance{Namespace: "ns", ID: id, SandboxID: "pod"}
		c := &container{inst: inst, dir: b.sandboxDir(&inst)}
		require.NoError(t, b.joinSandbox(c, ""))
		return c
	}
	pause := join("pod")
	app := join("app")
	dir := pause.dir

	// An upgraded shim must find the sandboxes of the release before it here.
	sum := sha256.Sum256([]byte("ns/pod"))
	assert.EqualValues(t, fmt.Sprintf("%s/.shims/%x", run, sum[:10]), dir)

	assert.False(t, b.removeMember(dir, &pause.inst))
	assert.Nil(t, b.findContainer(&pause.inst))
	assert.Same(t, app, b.findContainer(&app.inst))

	assert.True(t, b.removeMember(dir, &app.inst))
	assert.Nil(t, b.sandboxes.Get(&app.inst))
	assert.True(t, b.removeMember(dir, &app.inst), "a second Destroy must finish the clean-up")
}
