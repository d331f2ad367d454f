package integration

import (
	"fmt"
	"regexp"
	"slices"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestV8AnswersToTheTaskAPI(t *testing.T) {
	h := v8Host(t, "")
	c := h.startIdle(scriptArgs("take=50", "trap=SIGTERM", "idle"))
	used := c.usage()
	assert.Greater(t, used.memory, uint64(50*mib))
	assert.Positive(t, used.cpu)
	assert.Positive(t, used.pids)
	pids := must(c.task.Pids(h.ctx))
	require.Len(t, pids, 1)
	assert.Equal(t, c.Pid(), pids[0].Pid)

	_, err := c.addExec("true", nil, nil)
	assert.Contains(t, h.requireRefused("backend.none", err), "run it as a container of its own")

	require.NoError(t, c.task.Pause(h.ctx))
	c.signal(syscall.SIGTERM)
	assert.Equal(t, containerd.Paused, c.status())
	require.NoError(t, c.task.Resume(h.ctx))
	assert.Equal(t, 7, c.finish().code)

	c = h.startIdle(scriptArgs("spin"))
	require.NoError(t, c.task.Pause(h.ctx))
	c.killShim()
}

func TestV8ScriptHandlesASignalOrEndsWithIt(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, "")
	for _, tc := range []struct {
		steps  []string
		signal syscall.Signal
		code   int
	}{
		{[]string{"idle"}, syscall.SIGTERM, 143},
		{[]string{"spin"}, syscall.SIGTERM, 143},
		// Once a script handles any signal, or has run for half a second, Deno catches these three itself.
		{[]string{"trap=SIGUSR2", "idle"}, syscall.SIGHUP, 129},
		{[]string{"trap=SIGUSR2", "idle"}, syscall.SIGINT, 130},
		{[]string{"trap=SIGUSR2", "spin"}, syscall.SIGTERM, 143},
		{[]string{"trap=SIGTERM", "spin"}, syscall.SIGKILL, 137},
		{[]string{"node-trap=SIGINT", "idle"}, syscall.SIGINT, 8},
	} {
		c := h.startIdle(scriptArgs(tc.steps...))
		c.signal(syscall.SIGWINCH)
		c.signal(tc.signal)
		assert.Equal(t, tc.code, c.finish().code, "%v after %v", tc.signal, tc.steps)
	}

	assert.Equal(t, 143, h.run("", scriptArgs("trap=SIGUSR2", "raise=SIGTERM", "idle")).code)
	assert.Equal(t, 134, h.run("", scriptArgs("abort")).code)

	unstarted := h.newContainer(newID(), "", scriptArgs("ran"))
	require.NoError(t, unstarted.create(nil))
	unstarted.signal(syscall.SIGKILL)
	assert.Equal(t, result{code: 137}, unstarted.finish())

	// A client may stop a container while Deno is still starting.
	starting := h.newContainer(newID(), "", scriptArgs("idle")).start(nil)
	starting.signal(syscall.SIGTERM)
	assert.Equal(t, 143, starting.finish().code)
}

func TestV8KeepsItsMemoryLimit(t *testing.T) {
	h := v8Host(t, "limits.memory = '128MiB'")
	assert.Equal(t, result{stdout: "ok\n"}, h.run("", scriptArgs("take=40")))
	// The first fills buffers, which are outside V8's heap, and the second fills the heap.
	for _, step := range []string{"take=500", "leak"} {
		c := h.newContainer(newID(), "", scriptArgs(step))
		events := watchEvents(h, c.meta.ID())
		got := c.start(nil).finish()
		require.Equal(t, 137, got.code, "%s: %s", step, got.stderr)
		assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(events()), step)
		assert.Equal(t, "out of memory", h.exitRecord(c.ID()).Reason, step)
	}
}

func TestV8KeepsItsCPULimit(t *testing.T) {
	h := v8Host(t, "limits.cpus = 0.5")
	c := h.startIdle(scriptArgs("spin"))
	throttled := func() (count string) {
		for _, dir := range cgroupDirs(c.ID()) {
			count += regexp.MustCompile(`nr_throttled \d+`).FindString(readFile(dir + "/cpu.stat"))
		}
		return count
	}
	before := throttled()
	eventually(t, "the kernel to throttle the script", func() bool { return throttled() != before })
	assert.EqualValues(t, 50_000, limitsIn(cgroupDirs(c.ID())...).quota)
}

func TestV8HasItsLimitsInACgroupThatExists(t *testing.T) {
	h := v8Host(t, limitsProfile)
	id := existingCgroup(t)
	h.newContainer(id, "", scriptArgs("idle")).requireLimitsFollowUpdates(cgroupDirs(id)...)
}

func TestV8HasItsLimitsUnderTheSystemdDriver(t *testing.T) {
	needSystemd(t)
	h := v8Host(t, limitsProfile)
	id := newID()
	c := h.newContainer(id, "", scriptArgs("idle"), oci.WithCgroup("bulkhead.slice:test:"+id))
	c.requireLimitsFollowUpdates("/sys/fs/cgroup/bulkhead.slice/test-" + id + ".scope")
}

func TestV8ScriptGetsItsGraceAndEndsWithItsLifetime(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, graceProfile())
	polite := h.startIdle(scriptArgs("trap=SIGTERM", "idle"))
	unaware := h.startIdle(scriptArgs("idle"))
	brief := new(*h).withProfile("v8", fmt.Sprintf("limits.lifetime = '%ds'", scaled(2, 20)))
	stuck := brief.newContainer(newID(), "", scriptArgs("trap=SIGTERM", "spin")).start(nil)

	assert.Equal(t, 7, polite.finish().code)
	assert.Len(t, h.auditEvents(polite.ID(), "grace"), 1)
	assert.Equal(t, 143, unaware.finish().code)
	assert.Equal(t, 137, stuck.finish().code)
	assert.Contains(t, brief.exitRecord(stuck.ID()).Reason, "lifetime of")
}
