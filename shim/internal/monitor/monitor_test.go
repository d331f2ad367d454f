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

// outcome is what a monitor did to its sandbox.
type outcome struct {
	logged, dropped, bytes int
	last                   audit.Record
	reasons                []string
	elsewhere              []audit.Record
	diskFull               bool
}

func watch(settings policy.Monitor, env ...string) (*Monitor, *outcome) {
	o := &outcome{}
	settings.Events, settings.MaxLog = []string{policy.EventExec}, 256<<20
	logRecord := func(r audit.Record) (int, error) {
		if o.diskFull {
			return 0, errors.New("full")
		}
		if o.last, o.dropped = r, o.dropped+r.Dropped; r.Event != audit.Dropped {
			o.logged++
		}
		line, err := json.Marshal(r)
		o.bytes += len(line)
		return len(line), err
	}
	return New(&settings, env, Callbacks{
		Log: logRecord,
		Keep: func(r audit.Record) {
			if _, err := logRecord(r); err != nil {
				o.elsewhere = append(o.elsewhere, r)
			}
		},
		Kill: func(reason string) { o.reasons = append(o.reasons, reason) },
	}), o
}

func exec(args ...string) backends.Event {
	return backends.Event{Kind: policy.EventExec, File: args[0], Args: args}
}

func nothingSpent() backends.ResourceUsage { return backends.ResourceUsage{} }

func TestASteadyRateIsLoggedWholeAndAFloodIsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, o := watch(policy.Monitor{})
		const steady, flood = 30_000, 50_000
		for range steady {
			m.Report(exec("/bin/true"))
			time.Sleep(time.Second / 500)
		}
		assert.Equal(t, steady, o.logged)
		for range flood {
			m.Report(exec("/bin/true"))
		}
		o.diskFull = true
		time.Sleep(time.Minute)
		m.Report(exec("/bin/true"))
		o.diskFull = false
		m.Close(nothingSpent)
		assert.Equal(t, steady+eventBurst, o.logged)
		assert.Equal(t, steady+flood+1, o.logged+o.dropped)
	})
}

func TestEventsThatAFullDiskRefusesAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, o := watch(policy.Monitor{})
		o.diskFull = true
		m.Report(exec("/bin/true"))
		time.Sleep(time.Minute)
		synctest.Wait()
		m.mu.Lock()
		o.diskFull = false
		m.mu.Unlock()
		time.Sleep(2 * time.Minute)
		synctest.Wait()
		assert.Equal(t, 1, o.dropped, "the count is logged once there is room, with no further event")

		o.diskFull = true
		m.Report(exec("/bin/true"))
		m.Report(exec("/bin/true"))
		m.Close(nothingSpent)
		require.Len(t, o.elsewhere, 1)
		assert.Equal(t, 2, o.elsewhere[0].Dropped)
	})
}

func TestAKillRuleFailsClosed(t *testing.T) {
	noPush := policy.MonitorRule{Name: "r", Event: policy.EventExec, Action: policy.ActionKill, Files: []string{"git"}, Args: []string{"*push*"}}
	const lost = "killed by the rule 'r': events were lost before it could judge them"
	for name, c := range map[string]struct {
		event  backends.Event
		reason string
	}{
		"its program with unread arguments": {
			backends.Event{Kind: policy.EventExec, File: "/bin/git", ArgsUnknown: true},
			"killed by the rule 'r': exec /bin/git, which could not be read whole (see monitor.on_unreadable)",
		},
		"another program with unread arguments":  {backends.Event{Kind: policy.EventExec, File: "/bin/ld", ArgsUnknown: true}, ""},
		"an unread program with other arguments": {backends.Event{Kind: policy.EventExec, FileUnknown: true, Args: []string{"x", "pull"}}, ""},
		"lost execs":                             {backends.Event{Kind: policy.EventExec, Lost: 3}, lost},
		"lost events of no known kind":           {backends.Event{Lost: 3}, lost},
		"lost writes":                            {backends.Event{Kind: policy.EventWrite, Lost: 3}, ""},
	} {
		m, o := watch(policy.Monitor{Rules: []policy.MonitorRule{noPush}})
		m.Report(c.event)
		m.Close(nothingSpent)
		assert.Equal(t, c.reason, strings.Join(o.reasons, ""), name)
		assert.Equal(t, c.event.Lost, o.dropped, name)
	}
}

func TestAnUnreadableEventCanBeOnlyLogged(t *testing.T) {
	rule := policy.MonitorRule{Name: "r", Event: policy.EventWrite, Action: policy.ActionKill, Files: []string{"/etc/*"}}
	m, o := watch(policy.Monitor{Rules: []policy.MonitorRule{rule}, LogUnreadable: true})
	m.Report(backends.Event{Kind: policy.EventWrite, FileUnknown: true})
	m.Close(nothingSpent)
	assert.Empty(t, o.reasons)
	assert.Equal(t, unreadable, o.last.Detail)
}

func TestAFloodDoesNotHideAKill(t *testing.T) {
	m, o := watch(policy.Monitor{Rules: []policy.MonitorRule{{Name: "r", Event: policy.EventExec, Action: policy.ActionKill, Files: []string{"nc"}}}})
	m.MaxLog = 1
	for _, program := range []string{"/bin/true", "/bin/true", "/bin/nc", "/bin/nc"} {
		m.Report(exec(program))
	}
	assert.Equal(t, "/bin/nc", o.last.Program)
	m.Close(nothingSpent)
	assert.Equal(t, []string{"killed by the rule 'r': exec /bin/nc"}, o.reasons)
}

func TestThresholdsLookOnlyAtTheirWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, o := watch(policy.Monitor{Rules: []policy.MonitorRule{
			{Name: "burst", Event: policy.EventEgress, Action: policy.ActionLog, Count: 10, Within: time.Minute},
			{Name: "busy", Event: policy.EventCPU, Action: policy.ActionKill, CPUs: 0.9, Within: time.Minute},
		}})
		began := time.Now()
		// It is busy for half a minute, and from the tenth minute on.
		m.WatchCPU(func() backends.ResourceUsage {
			return backends.ResourceUsage{CPU: min(time.Since(began), 30*time.Second) + max(0, time.Since(began)-10*time.Minute)}
		})
		for range 9 {
			m.Blocked(9)
			time.Sleep(61 * time.Second)
		}
		assert.Zero(t, o.logged)
		m.Blocked(10)
		assert.Equal(t, "10 egress events within 1m0s", o.last.Detail)
		time.Sleep(2 * time.Minute)
		m.Close(nothingSpent)
		assert.Equal(t, []string{"killed by the rule 'busy': 0.90 CPUs for 1m0s"}, o.reasons)
	})
}

func TestSecretsAndLongArgumentsStayOutOfTheLog(t *testing.T) {
	m, o := watch(policy.Monitor{Redact: []*regexp.Regexp{regexp.MustCompile(`(?i)bearer \S+`)}}, "TOKEN=sk-12345", "LONGER=sk-123456789", "HOME=/home/agent", "N=1")
	m.Report(exec("/home/agent/curl", "-1", "Auth: Bearer abc, more", "", "key=sk-123456789"))
	assert.Equal(t, []string{"/home/agent/curl", "-1", "Auth: [redacted] more", "", "key=[redacted]"}, o.last.Args)
	o.bytes = 0
	m.Report(exec(strings.Split(strings.Repeat("x", 9000)+strings.Repeat(" ", 9000), " ")...))
	assert.Less(t, o.bytes, 3*maxText)
}
