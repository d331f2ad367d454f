package monitor

import (
	"encoding/json"
	"errors"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// fakeContainer implements the Callbacks, and records what a Monitor did through them.
type fakeContainer struct {
	// logged and dropped count events, and bytes is the total size of the records.
	logged, dropped, bytes int
	last                   audit.Record
	killReasons            []string
	// fallback holds the records that keep could not write to the log.
	fallback []audit.Record
	diskFull bool
}

func (c *fakeContainer) log(r audit.Record) (int, error) {
	if c.diskFull {
		return 0, errors.New("the disk is full")
	}
	c.last = r
	c.dropped += r.Dropped
	if r.Event != audit.Dropped {
		c.logged++
	}
	line, err := json.Marshal(r)
	c.bytes += len(line)
	return len(line), err
}

func (c *fakeContainer) keep(r audit.Record) {
	_, err := c.log(r)
	if err != nil {
		c.fallback = append(c.fallback, r)
	}
}

func (c *fakeContainer) kill(reason string) {
	c.killReasons = append(c.killReasons, reason)
}

// newTestMonitor returns a Monitor that logs every exec, in addition to what the settings ask for.
func newTestMonitor(settings policy.Monitor, env ...string) (*Monitor, *fakeContainer) {
	settings.Events = []string{policy.EventExec}
	settings.MaxLog = 256 << 20
	c := &fakeContainer{}
	return New(&settings, env, Callbacks{Log: c.log, Keep: c.keep, Kill: c.kill}), c
}

func execEvent(args ...string) backends.Event {
	return backends.Event{Kind: policy.EventExec, File: args[0], Args: args}
}

func noUsage() backends.ResourceUsage { return backends.ResourceUsage{} }

// locked runs access with the Monitor's lock held. Its timers call the fakeContainer under that lock too.
func locked(m *Monitor, access func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	access()
}

func TestASteadyRateIsLoggedAndAFloodIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, container := newTestMonitor(policy.Monitor{})
		const steady, flood = 30_000, 50_000
		for range steady {
			m.Report(execEvent("/bin/true"))
			time.Sleep(time.Second / 500)
		}
		assert.Equal(t, steady, container.logged)
		for range flood {
			m.Report(execEvent("/bin/true"))
		}
		locked(m, func() { container.diskFull = true })
		time.Sleep(time.Minute)
		m.Report(execEvent("/bin/true"))
		locked(m, func() { container.diskFull = false })
		m.Close(noUsage)
		assert.Equal(t, steady+eventBurst, container.logged)
		assert.Equal(t, steady+flood+1, container.logged+container.dropped)
	})
}

func TestEventsThatAFullDiskRefusesAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, container := newTestMonitor(policy.Monitor{})
		container.diskFull = true
		m.Report(execEvent("/bin/true"))
		time.Sleep(time.Minute)
		synctest.Wait()
		locked(m, func() { container.diskFull = false })
		time.Sleep(2 * time.Minute)
		synctest.Wait()
		assert.Equal(t, 1, container.dropped, "the count is logged once there is room, with no further event")

		container.diskFull = true
		m.Report(execEvent("/bin/true"))
		m.Report(execEvent("/bin/true"))
		m.Close(noUsage)
		require.Len(t, container.fallback, 1)
		assert.Equal(t, 2, container.fallback[0].Dropped)
	})
}

func TestAKillRuleFailsClosed(t *testing.T) {
	noPush := policy.MonitorRule{
		Name:   "r",
		Event:  policy.EventExec,
		Action: policy.ActionKill,
		Files:  []string{"git"},
		Args:   []string{"*push*"},
	}
	const lost = "killed by the rule 'r': events were lost before it could judge them"
	for name, c := range map[string]struct {
		event  backends.Event
		reason string
	}{
		"its program with unread arguments": {
			event:  backends.Event{Kind: policy.EventExec, File: "/bin/git", ArgsUnknown: true},
			reason: "killed by the rule 'r': exec /bin/git, which could not be read whole (see monitor.on_unreadable)",
		},
		"another program with unread arguments": {
			event: backends.Event{Kind: policy.EventExec, File: "/bin/ld", ArgsUnknown: true},
		},
		"an unread program with other arguments": {
			event: backends.Event{Kind: policy.EventExec, FileUnknown: true, Args: []string{"x", "pull"}},
		},
		"lost execs": {
			event:  backends.Event{Kind: policy.EventExec, Lost: 3},
			reason: lost,
		},
		"lost events of no known kind": {
			event:  backends.Event{Lost: 3},
			reason: lost,
		},
		"lost writes": {
			event: backends.Event{Kind: policy.EventWrite, Lost: 3},
		},
	} {
		m, container := newTestMonitor(policy.Monitor{Rules: []policy.MonitorRule{noPush}})
		m.Report(c.event)
		m.Close(noUsage)
		assert.Equal(t, c.reason, strings.Join(container.killReasons, ""), name)
		assert.Equal(t, c.event.Lost, container.dropped, name)
	}
}

func TestLogUnreadableLogsInsteadOfKilling(t *testing.T) {
	rule := policy.MonitorRule{Name: "r", Event: policy.EventWrite, Action: policy.ActionKill, Files: []string{"/etc/*"}}
	m, container := newTestMonitor(policy.Monitor{Rules: []policy.MonitorRule{rule}, LogUnreadable: true})
	m.Report(backends.Event{Kind: policy.EventWrite, FileUnknown: true})
	m.Close(noUsage)
	assert.Empty(t, container.killReasons)
	assert.Equal(t, detailUnreadable, container.last.Detail)
}

func TestOneDetailDoesNotReplaceAnother(t *testing.T) {
	rule := policy.MonitorRule{Name: "r", Event: policy.EventExec, Action: policy.ActionKill, Files: []string{"nc"}}
	m, container := newTestMonitor(policy.Monitor{Rules: []policy.MonitorRule{rule}})
	m.redactor.values.overflowed = true

	m.Report(backends.Event{Kind: policy.EventExec, File: "/bin/nc", Refused: true, ArgsUnknown: true})

	assert.Equal(t, detailDenied+"; "+detailTooManyValues+"; "+detailUnreadable, container.last.Detail)
	assert.Contains(t, container.killReasons[0], "killed by the rule 'r': exec ")
}

func TestAFloodDoesNotHideAKill(t *testing.T) {
	rule := policy.MonitorRule{Name: "r", Event: policy.EventExec, Action: policy.ActionKill, Files: []string{"nc"}}
	m, container := newTestMonitor(policy.Monitor{Rules: []policy.MonitorRule{rule}})
	m.MaxLog = 1
	for _, program := range []string{"/bin/true", "/bin/true", "/bin/nc", "/bin/nc"} {
		m.Report(execEvent(program))
	}
	assert.Equal(t, "/bin/nc", container.last.Program)
	m.Close(noUsage)
	assert.Equal(t, []string{"killed by the rule 'r': exec /bin/nc"}, container.killReasons)
}

func TestThresholdsLookOnlyAtTheirWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, container := newTestMonitor(policy.Monitor{Rules: []policy.MonitorRule{
			{Name: "burst", Event: policy.EventEgress, Action: policy.ActionLog, Count: 10, Within: time.Minute},
			{Name: "busy", Event: policy.EventCPU, Action: policy.ActionKill, CPUs: 0.9, Within: time.Minute},
		}})
		start := time.Now()
		// The container uses one CPU for the first 30 seconds, and again from the tenth minute on.
		m.WatchCPU(func() backends.ResourceUsage {
			elapsed := time.Since(start)
			return backends.ResourceUsage{CPU: min(elapsed, 30*time.Second) + max(0, elapsed-10*time.Minute)}
		})

		for range 9 {
			m.Blocked(9)
			time.Sleep(61 * time.Second)
		}
		locked(m, func() { assert.Zero(t, container.logged) })
		m.Blocked(10)
		locked(m, func() { assert.Equal(t, "10 egress events within 1m0s", container.last.Detail) })
		time.Sleep(2 * time.Minute)
		m.Close(noUsage)
		assert.Equal(t, []string{"killed by the rule 'busy': 0.90 CPUs for 1m0s"}, container.killReasons)
	})
}

func TestSecretsAndLongArgumentsStayOutOfTheLog(t *testing.T) {
	settings := policy.Monitor{Redact: []*regexp.Regexp{regexp.MustCompile(`(?i)bearer \S+`)}}
	m, container := newTestMonitor(settings, "TOKEN=sk-12345", "LONGER=sk-123456789", "HOME=/home/agent", "N=1")
	m.Report(execEvent("/home/agent/curl", "-1", "Auth: Bearer abc, more", "", "key=sk-123456789"))
	assert.Equal(t, []string{"/home/agent/curl", "-1", "Auth: [redacted] more", "", "key=[redacted]"}, container.last.Args)

	container.bytes = 0
	oneLongAndManyEmpty := append([]string{strings.Repeat("x", 9000)}, make([]string, 9000)...)
	m.Report(execEvent(oneLongAndManyEmpty...))
	assert.Less(t, container.bytes, 3*maxText)
}
