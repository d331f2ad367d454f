// Package monitor judges what a workload does by its profile's rules, and bounds
// what that adds to the audit log. It is the same for every backend.
package monitor

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/log"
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

// Callbacks is what a Monitor acts on.
type Callbacks struct {
	// Log returns the size of the line that it wrote.
	Log func(audit.Record) (int, error)
	// Keep is for a record that must not be lost. If the audit log cannot take it, it goes elsewhere.
	Keep func(audit.Record)
	// Logged is how many bytes of events the container's earlier runs have logged.
	Logged int64
	// SaveLogged stores that count for its next run. It may be nil.
	SaveLogged func(int64)
	// Kill must not wait for the workload.
	Kill func(reason string)
}

// Monitor watches one container. A nil one does nothing.
type Monitor struct {
	*policy.Monitor
	sandbox  Callbacks
	redactor redactor
	stop     chan struct{}

	mu    sync.Mutex
	limit *rate.Limiter
	// windows has, for each rule with a count, the times of its latest matches.
	windows map[int][]time.Time
	// logged counts against MaxLog, and saved is its value when it was last stored.
	logged, saved int64
	dropped       int
	// tellDropped is set while a record of dropped events is due, after dropDelay.
	tellDropped *time.Timer
	dropDelay   time.Duration
	killed      bool
	spent       backends.ResourceUsage
}

// New returns nil if nothing is to be watched. env is the container's environment.
func New(settings *policy.Monitor, env []string, sandbox Callbacks) *Monitor {
	if !settings.On() {
		return nil
	}
	m := &Monitor{
		Monitor: settings, sandbox: sandbox, redactor: redactor{patterns: settings.Redact}, stop: make(chan struct{}),
		limit: rate.NewLimiter(eventsPerSecond, eventBurst), windows: map[int][]time.Time{}, dropDelay: time.Second,
		logged: sandbox.Logged, saved: sandbox.Logged,
	}
	m.RedactEnv(env)
	return m
}

// RedactEnv keeps the values of an environment out of the log from now on.
func (m *Monitor) RedactEnv(env []string) {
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
		m.lose(e)
		return
	}
	if !slices.Contains(m.Reported(), e.Kind) {
		return
	}
	rule := m.match(e, 1)
	if rule == nil && !m.logs(e) {
		return
	}
	// A record is costly to make, so that waits until it is known to be needed.
	m.act(rule, func() audit.Record {
		record := m.redactor.record(e)
		if e.FileUnknown || e.ArgsUnknown {
			record.Detail = unreadable
		}
		return record
	})
}

// unreadable is the detail of an event whose path or arguments the backend could not read whole.
const unreadable = "could not be read whole"

// logs reports whether an event goes to the log without a rule.
func (m *Monitor) logs(e backends.Event) bool {
	if e.FileUnknown || e.ArgsUnknown {
		return true
	}
	if !slices.Contains(m.Events, e.Kind) {
		return false
	}
	return e.Kind != policy.EventWrite || m.LogsWrite(e.File) || m.LogsWrite(e.Resolved)
}

// lose counts events that the backend could not pass on. Any of them may be the one that a kill rule is for.
func (m *Monitor) lose(e backends.Event) {
	for _, r := range m.Rules {
		watchesThem := r.Event == e.Kind || e.Kind == "" && slices.Contains(m.Reported(), r.Event)
		if watchesThem && r.Action == policy.ActionKill {
			m.kill(fmt.Sprintf("killed by the rule '%s': events were lost before it could judge them", r.Name))
		}
	}
	m.drop(e.Lost)
}

// Blocked takes a number of attempts that the egress mode has blocked.
func (m *Monitor) Blocked(attempts int) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if rule := m.match(backends.Event{Kind: policy.EventEgress}, attempts); rule != nil {
		m.act(rule, func() audit.Record { return audit.Record{Event: audit.Threshold} })
	}
}

var severity = map[string]int{policy.ActionLog: 1, policy.ActionDeny: 2, policy.ActionKill: 3}

// match returns the most severe of the rules that an event sets off, if it happens so many times.
func (m *Monitor) match(e backends.Event, times int) (strictest *policy.MonitorRule) {
	for i := range m.Rules {
		r := &m.Rules[i]
		if r.Event != e.Kind || !m.couldMatch(*r, e) {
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

// couldMatch reports whether an event meets a rule's conditions. One on something that could not be read
// holds, or a workload could hide from the rule behind a path or command line that is too long.
func (m *Monitor) couldMatch(r policy.MonitorRule, e backends.Event) bool {
	if e.FileUnknown && !m.LogUnreadable {
		r.Files = nil
	}
	if e.ArgsUnknown && !m.LogUnreadable {
		r.Args = nil
	}
	// Of such an exec, gVisor tells only the program's name.
	if e.ArgsUnknown && !strings.Contains(e.File, "/") {
		r.Files = slices.Clone(r.Files)
		for i, glob := range r.Files {
			r.Files[i] = path.Base(glob)
		}
	}
	return r.Matches([]string{e.File, e.Resolved}, e.Args, e.Address)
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

// act logs an event, and carries out the rule that it set off, if any. The caller must hold mu.
func (m *Monitor) act(rule *policy.MonitorRule, makeRecord func() audit.Record) {
	fatal := rule != nil && rule.Action == policy.ActionKill && !m.killed
	if !fatal && (m.logged >= m.MaxLog || !m.limit.Allow()) {
		m.drop(1)
		return
	}
	record := makeRecord()
	if rule != nil {
		record.Rule, record.Action = rule.Name, rule.Action
		if rule.Count > 0 {
			record.Detail = fmt.Sprintf("%d %s events within %s", rule.Count, rule.Event, rule.Within)
		}
	}
	if fatal {
		m.kill(fmt.Sprintf("killed by the rule '%s': %s", rule.Name, cause(record)))
		m.sandbox.Keep(record)
		return
	}
	size, err := m.sandbox.Log(record)
	if err != nil {
		m.drop(1)
		return
	}
	m.logged += int64(size)
}

// cause says what a record is of, for the reason of a kill.
func cause(record audit.Record) string {
	what := strings.TrimSpace(record.Event + " " + record.Subject())
	switch {
	case record.Detail == unreadable:
		return what + ", which " + unreadable + " (see monitor.on_unreadable)"
	case record.Detail != "" && record.Detail != permissionDenied:
		return record.Detail
	}
	return what
}

const permissionDenied = "permission denied"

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
	m.scheduleFlush()
}

func (m *Monitor) scheduleFlush() {
	if m.tellDropped == nil {
		m.tellDropped = time.AfterFunc(m.dropDelay, m.flush)
		m.dropDelay = min(2*m.dropDelay, time.Hour) // or these records would be a flood too
	}
}

func (m *Monitor) droppedRecord() audit.Record {
	record := audit.Record{Event: audit.Dropped}
	record.Dropped = m.dropped
	return record
}

// flush logs the count of dropped events. While the log's disk is full it keeps the count, and tries again later.
func (m *Monitor) flush() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tellDropped = nil
	if m.dropped == 0 {
		return
	}
	if _, err := m.sandbox.Log(m.droppedRecord()); err != nil {
		log.L.WithError(err).Warnf("%d events are missing from the audit log so far", m.dropped)
		m.scheduleFlush()
		return
	}
	m.dropped = 0
}

// saveLogged stores how much of MaxLog has been used, if that has changed.
func (m *Monitor) saveLogged() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.logged != m.saved && m.sandbox.SaveLogged != nil {
		m.sandbox.SaveLogged(m.logged)
		m.saved = m.logged
	}
}

// Close accounts for the dropped events, and returns what the container has used.
// spent is a last reading, which may have come too late.
func (m *Monitor) Close(spent func() backends.ResourceUsage) backends.ResourceUsage {
	if m == nil {
		return backends.ResourceUsage{}
	}
	close(m.stop)
	m.saveLogged()

	m.mu.Lock()
	if m.dropped > 0 {
		m.sandbox.Keep(m.droppedRecord())
		m.dropped = 0
	}
	m.mu.Unlock()
	return m.note(spent())
}
