package integration

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyItsClientCanKillInit(t *testing.T) {
	aloneAndInAPod(t, "", func(t *testing.T, h *host, placement oci.SpecOpts) {
		const killInit = "for signal in KILL STOP HUP SEGV; do kill -$signal 1; done; "
		c := h.newContainer(newID(), killInit+stoppable, placement).start(nil)
		c.awaitOutput("ready")
		assert.Equal(t, result{}, c.exec(killInit))
		c.signal(syscall.SIGTERM)
		assert.Equal(t, 7, c.wait(), "init was still there to handle the signal")

		c = h.startIdle(placement)
		c.signal(syscall.SIGTERM)
		assert.Equal(t, result{}, c.exec("true"), "init has no handler")
		c.signal(syscall.SIGKILL)
		assert.Equal(t, 137, c.wait())
	})
}

func TestARunscThatCannotProtectInitStillRuns(t *testing.T) {
	needBackend(t, "gvisor")
	notUnderEmulation(t, sameOnEveryHost)
	older := writeScript(t, t.TempDir()+"/runsc", `case "$*" in *--signal-unkillable-policy*) exit 2; esac; exec runsc "$@"`)
	h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", fmt.Sprintf("[backends.gvisor]\npath = %q", older))
	assert.Equal(t, result{stdout: "ran\n"}, h.run("echo ran"))
}

// graceProfile sends SIGTERM after a few seconds, and leaves far longer than any test takes to exit.
func graceProfile() string {
	lifetime := time.Hour + time.Duration(scaled(3, 60))*time.Second
	return fmt.Sprintf("limits = { lifetime = '%s', grace = '1h' }", lifetime)
}

func TestGraceSendsSIGTERMBeforeTheLifetimeEnds(t *testing.T) {
	slowUnderEmulation(t)
	onEachBackendIn(t, "k8s.io", graceProfile(), func(t *testing.T, h *host) {
		start := func(opts ...oci.SpecOpts) *container {
			c := h.newContainer(newID(), stoppable, opts...).start(nil)
			c.awaitOutput("ready")
			return c
		}
		paused := start()
		require.NoError(t, paused.task.Pause(h.ctx))
		alone := start()
		pause := h.startPod()
		member := start(inPod(pause))

		for _, c := range []*container{alone, member} {
			assert.Equal(t, 7, c.wait())
			records := h.auditEvents(c.ID(), "grace")
			require.Len(t, records, 1)
			assert.Contains(t, records[0].Detail, "ends in 1h0m0s")
		}
		assert.Contains(t, bulkhead("audit", "--file", h.auditLog, member.ID()).stdout, "sent SIGTERM")
		assert.Equal(t, containerd.Running, pause.status())
		assert.Empty(t, h.auditEvents(pause.ID(), "grace"))

		assert.Len(t, h.auditEvents(paused.ID(), "grace"), 1)
		assert.Equal(t, containerd.Paused, paused.status())
		require.NoError(t, paused.task.Resume(h.ctx))
		assert.Equal(t, 7, paused.wait())
	})
}
