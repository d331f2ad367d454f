// Package monitor judges what a workload does by its profile's rules, and bounds
// what that adds to the audit log. It is the same for every backend.
package monitor

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// A container's events are logged at up to this rate. The rest are counted.
const (
	eventsPerSecond = 2000
	eventBurst      = 5000
)

// Sandbox is what a Monitor acts on.
type Sandbox struct {
	// Log returns the size of the line that it wrote.
	Log func(audit.Record) (int, error)
	// Kill must not wait for the workload.
	Kill func(reason string)
}

// Monitor watches one container. A nil one does nothing.
type Monitor struct {
	*policy.Monitor
	sandbox  Sandbox
	redactor redactor
	stop     chan struct{}

	mu    sync.Mutex
	limit *rate.Limiter
	// windows has, for each rule with a count, the times of its latest matches.
	windows map[int][]time.Time
	logged  int64
	dropped int
	// tellDropped is set while a record of dropped events is due, after dropDelay.
	tellDropped *time.Timer
	dropDelay   time.Duration
	killed      bool
	spent       backends.Spent
}

// New returns nil if nothing is to be watched. env is the container's environment.
func New(settings *policy.Monitor, env []string, sandbox Sandbox) *Monitor {
	if !settings.On() {
		return nil
	}
	m := &Monitor{
		Monitor: settings, sandbox: sandbox, redactor: redactor{patterns: settings.Redact}, stop: make(chan struct{}),
		limit: rate.NewLimiter(eventsPerSecond, eventBurst), windows: map[int][]time.Time{}, dropDelay: time.Second,
	}
	m.Conceal(env)
	return m
}

// Conceal keeps the values of an environment out of the log from now on.
func (m *Monitor) Conceal(env []string) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.redactor.add(env)
}

// Report takes an event from the backend.
func (m *Monitor) Report(e backends.Event) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if e.Lost > 0 {
		m.drop(e.Lost)
		return
	}
	if !slices.Contains(m.Reported(), e.Kind) {
		return
	}
	rule := m.match(e, 1)
	if rule == nil && (!slices.Contains(m.Events, e.Kind) || e.Kind == policy.EventWrite && !m.LogsWrite(e.File) && !m.LogsWrite(e.Resolved)) {
		return
	}
	m.act(rule, m.redactor.record(e))
}

// Blocked takes a number of attempts that the egress mode has blocked.
func (m *Monitor) Blocked(attempts int) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if rule := m.match(backends.Event{Kind: policy.EventEgress}, attempts); rule != nil {
		m.act(rule, audit.Record{Event: audit.Threshold})
	}
}

var severity = map[string]int{policy.ActionLog: 1, policy.ActionDeny: 2, policy.ActionKill: 3}

// match returns the most severe of the rules that an event sets off, if it happens so many times.
func (m *Monitor) match(e backends.Event, times int) (strictest *policy.MonitorRule) {
	for i := range m.Rules {
		r := &m.Rules[i]
		if r.Event != e.Kind || !r.Matches([]string{e.File, e.Resolved}, e.Args, e.Address) {
			continue
		}
		// A program that has taken a denied one's name was not stopped.
		if r.Action == policy.ActionDeny && !e.Refused && !slices.Contains(m.Hidden, e.Resolved) {
			continue
		}
		if r.Count > 0 && !m.reaches(i, times) {
			continue
		}
		if strictest == nil || severity[r.Action] > severity[strictest.Action] {
			strictest = r
		}
	}
	return strictest
}

// reaches counts matches of a rule, and starts afresh once it has its count.
func (m *Monitor) reaches(rule, matches int) bool {
	now, r, window := time.Now(), &m.Rules[rule], m.windows[rule]
	for len(window) > 0 && now.Sub(window[0]) > r.Within {
		window = window[1:]
	}
	if int64(len(window)+matches) >= r.Count {
		delete(m.windows, rule)
		return true
	}
	m.windows[rule] = append(window, slices.Repeat([]time.Time{now}, matches)...)
	return false
}

// act must be called with mu held. rule may be nil.
func (m *Monitor) act(rule *policy.MonitorRule, record audit.Record) {
	fatal := false
	if rule != nil {
		record.Rule, record.Action, fatal = rule.Name, rule.Action, rule.Action == policy.ActionKill && !m.killed
		if rule.Count > 0 {
			record.Detail = fmt.Sprintf("%d %s events within %s", rule.Count, rule.Event, rule.Within)
		}
	}
	if fatal {
		what := record.Detail
		if what == "" {
			what = record.Event + " " + record.Subject()
		}
		m.kill(fmt.Sprintf("killed by the rule '%s': %s", rule.Name, what))
	}
	if !fatal && (m.logged >= m.MaxLog || !m.limit.Allow()) {
		m.drop(1)
		return
	}
	size, err := m.sandbox.Log(record)
	if m.logged += int64(size); err != nil {
		m.drop(1)
	}
}

func (m *Monitor) kill(reason string) {
	if !m.killed {
		m.killed = true
		m.sandbox.Kill(reason)
	}
}

func (m *Monitor) drop(events int) {
	if m.dropped += events; m.KillOnFlood {
		m.kill("killed because not all its events could be logged")
	}
	if m.tellDropped == nil {
		m.tellDropped = time.AfterFunc(m.dropDelay, m.flush)
		m.dropDelay = min(2*m.dropDelay, time.Hour) // or these records would be a flood too
	}
}

func (m *Monitor) flush() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.tellDropped != nil {
		m.tellDropped.Stop()
	}
	if m.tellDropped = nil; m.dropped == 0 {
		return
	}
	record := audit.Record{Event: audit.Dropped}
	record.Dropped = m.dropped
	if _, err := m.sandbox.Log(record); err == nil {
		m.dropped = 0
	}
}

// Close accounts for the dropped events, and returns what the container has used.
// spent is a last reading, which may have come too late.
func (m *Monitor) Close(spent func() backends.Spent) backends.Spent {
	if m == nil {
		return backends.Spent{}
	}
	close(m.stop)
	m.flush()
	return m.note(spent())
}
