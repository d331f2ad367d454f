package integration

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var underSystemd = os.Getenv("TESTVM") == "systemd-host"

func TestTheSystemdDriverIsInferredFromTheCgroupPath(t *testing.T) {
	if !underSystemd {
		t.Skip("it needs a systemd of its own, which make test-vm gives it")
	}
	onEachBackend(t, "", func(t *testing.T, n *node) {
		inScope := func(script string) *box {
			id := newID()
			return n.define(id, script, oci.WithCgroup("bulkhead.slice:test:"+id), withMemory(256*mib))
		}
		b := inScope(forever).start(nil)
		b.await("ready")
		unit := "test-" + b.ID() + ".scope"
		assert.Contains(t, read(fmt.Sprintf("/proc/%d/cgroup", b.Pid())), "/bulkhead.slice/"+unit)
		assert.Equal(t, "active\n", command(nil, "systemctl", "is-active", unit).stdout)
		assert.EqualValues(t, 256*mib, b.usage().memoryLimit)
		require.NoError(t, b.task.Update(n.ctx, containerd.WithResources(memory(224*mib))))
		assert.EqualValues(t, 224*mib, b.usage().memoryLimit)
		assert.Equal(t, result{stdout: "inside\n"}, b.exec("echo inside"))
		require.NoError(t, b.task.Pause(n.ctx))
		require.NoError(t, b.task.Resume(n.ctx))
		b.signal(syscall.SIGKILL)
		assert.Equal(t, 137, b.finish().code)

		b = inScope(hog)
		events := watchEvents(n, b.container.ID())
		assert.Equal(t, 137, b.start(nil).finish().code)
		assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(events()))

		inScope(forever).start(nil).killShim()
	})
}
