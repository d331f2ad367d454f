package integration

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheSystemdDriverIsInferredFromTheCgroupPath(t *testing.T) {
	needSystemd(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		inScope := func(script string) *container {
			id := newID()
			return h.newContainer(id, script, oci.WithCgroup("bulkhead.slice:test:"+id), withMemory(256*mib))
		}
		c := inScope(runForever).start(nil)
		c.awaitOutput("ready")
		unit := "test-" + c.ID() + ".scope"
		assert.Contains(t, readFile(fmt.Sprintf("/proc/%d/cgroup", c.Pid())), "/bulkhead.slice/"+unit)
		assert.Equal(t, "active\n", runCommand(nil, "systemctl", "is-active", unit).stdout)
		assert.EqualValues(t, 256*mib, c.usage().memoryLimit)
		require.NoError(t, c.task.Update(h.ctx, containerd.WithResources(memoryResources(224*mib))))
		assert.EqualValues(t, 224*mib, c.usage().memoryLimit)
		assert.Equal(t, result{stdout: "inside\n"}, c.exec("echo inside"))
		require.NoError(t, c.task.Pause(h.ctx))
		require.NoError(t, c.task.Resume(h.ctx))
		c.signal(syscall.SIGKILL)
		assert.Equal(t, 137, c.finish().code)

		c = inScope(memoryHog)
		events := watchEvents(h, c.meta.ID())
		assert.Equal(t, 137, c.start(nil).finish().code)
		assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(events()))

		inScope(runForever).start(nil).killShim()
	})
}

func TestTheProxyIsChargedUnderTheSystemdDriver(t *testing.T) {
	needSystemd(t)
	builtInBackendsOnly(t)
	onEachBackend(t, "network.egress = 'public'\nlimits.memory = '256MiB'", func(t *testing.T, h *host) {
		id := newID()
		c := h.newContainer(id, runForever, oci.WithCgroup("bulkhead.slice:test:"+id)).start(nil)
		c.awaitOutput("ready")

		scope := "test-" + c.ID()
		if h.usesHostKernel() {
			scope = proxyName
		}
		_, cgroup := cgroupOfProcess(t, c.proxyPid(), "memory")
		assert.Contains(t, cgroup, "/bulkhead.slice/"+scope)

		c.signal(syscall.SIGKILL)
		assert.Equal(t, 137, c.finish().code)
		assert.NoDirExists(t, "/sys/fs/cgroup"+cgroup)
	})
}
