package integration

import (
	"strconv"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// forkUntilRefused counts the processes that it can start. The shell exits when a fork fails.
const forkUntilRefused = "i=0; while [ $i -lt 300 ]; do sleep 1000 >/dev/null 2>&1 & i=$((i+1)); echo $i; done"

// lastCount returns the last number that a script printed.
func lastCount(t *testing.T, got result) int {
	counts := strings.Fields(got.stdout)
	require.NotEmpty(t, counts, got.stderr)
	return must(strconv.Atoi(counts[len(counts)-1]))
}

func pidsUpdate(limit int64) containerd.UpdateTaskOpts {
	return containerd.WithResources(&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: &limit}})
}

func TestThePidsLimitCountsTheWorkloadsProcessesAndThreads(t *testing.T) {
	slowUnderEmulation(t)
	aloneAndInAPod(t, "limits.pids = 100", func(t *testing.T, h *host, placement oci.SpecOpts) {
		// The Go runtime has a few threads of its own, and the pause container is one more.
		threads := h.run("exec /probe threads 300", placement, withProbe(h, "/probe"))
		assert.InDelta(t, 92, lastCount(t, threads), 7)

		processes := h.run(forkUntilRefused, placement)
		assert.InDelta(t, 98, lastCount(t, processes), 1)
		assert.Contains(t, processes.stderr, "can't fork")
	})
}

func TestAContainerOutlivesReachingItsPidsLimit(t *testing.T) {
	slowUnderEmulation(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "exec sleep 1000", oci.WithPidsLimit(256)).start(nil)
		assert.Equal(t, 254, lastCount(t, c.exec(forkUntilRefused)))
		assert.Equal(t, containerd.Running, c.status())
		used := c.usage()
		assert.EqualValues(t, 256, used.pidsLimit)
		assert.EqualValues(t, 255, used.pids)
	})
}

func TestAnUpdateOfThePidsLimitHoldsOrIsRefusedOnGVisor(t *testing.T) {
	needBackend(t, "gvisor")
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", "")
	c := h.newContainer(newID(), "exec sleep 1000", oci.WithPidsLimit(400)).start(nil)
	assert.Contains(t, h.requireRefused("backend.none", c.task.Update(h.ctx, pidsUpdate(401))), "create the container again")

	require.NoError(t, c.task.Update(h.ctx, pidsUpdate(50)))
	assert.InDelta(t, 60, lastCount(t, c.exec(forkUntilRefused)), 25)
	assert.NotZero(t, c.wait())
	assert.Equal(t, "pids limit reached", h.exitRecord(c.ID()).Reason)
}
