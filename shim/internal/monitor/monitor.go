// Package monitor matches a workload's events against its profile's rules, and writes them to the audit log with
// secrets redacted and within limits on rate and size. It is the same for every backend.
package monitor

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// Callbacks connects a Monitor to its container. The functions are called with the Monitor's lock held, so they must
// not call the Monitor.
type Callbacks struct {
	// Log appends a record to the audit log, and returns the size of the line that it wrote.
	Log func(audit.Record) (int, error)
	// Keep writes a record that must not be lost. If the audit log cannot take it, Keep writes it elsewhere.
	Keep func(audit.Record)
	// Logged is the number of bytes of events that the container's earlier runs have logged.
	Logged int64
	// SaveLogged stores that number for the container's next run. It may be nil.
	SaveLogged func(int64)
	// Kill kills the sandbox. It must not wait for the workload to exit.
	Kill func(reason string)
}

// Monitor watches one container. The methods that it declares do nothing on a nil Monitor.
type Monitor struct {
	*policy.Monitor
	callbacks Callbacks
	// stop is closed by Close, to end the sampling goroutines.
	stop chan struct{}

	// mu guards the fields below.
	mu       sync.Mutex
	redactor redactor
	limiter  *rate.Limiter
	// windows holds the times of the recent matches of each rule with a count, keyed by the rule's index.
	windows map[int][]time.Time
	// logged is the number of bytes that count against MaxLog, and saved is its value when it was last stored.
	logged, saved int64
	// dropped is the number of dropped events that no record has reported yet.
	dropped int
	// flushTimer is set while a report of dropped events is scheduled. flushDelay is the delay for the next one.
	flushTimer *time.Timer
	flushDelay time.Duration
	killed     bool
	// usage holds the highest readings so far.
	usage backends.ResourceUsage
}

// New returns a Monitor for a container whose environment is env, or nil if the settings monitor nothing.
func New(settings *policy.Monitor, env []string, callbacks Callbacks) *Monitor {
	if !settings.On() {
		return nil
	}
	m := &Monitor{
		Monitor:    settings,
		callbacks:  callbacks,
		stop:       make(chan struct{}),
		redactor:   redactor{patterns: settings.Redact},
		limiter:    rate.NewLimiter(eventsPerSecond, eventBurst),
		windows:    map[int][]time.Time{},
		logged:     callbacks.Logged,
		saved:      callbacks.Logged,
		flushDelay: firstFlushDelay,
	}
	m.RedactEnv(env)
	return m
}

// RedactEnv keeps the values of the given environment variables out of all later records.
func (m *Monitor) RedactEnv(env []string) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.redactor.addEnv(env)
}

// Report handles an event from the backend.
func (m *Monitor) Report(e backends.Event) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()

	if e.Lost > 0 {
		m.handleLostEvents(e)
		return
	}
	if !slices.Contains(m.Reported(), e.Kind) {
		return
	}
	rule := m.match(e, 1)
	if rule == nil && !m.logsWithoutRule(e) {
		return
	}
	// Redaction is expensive, so the record is built only if it will be written.
	m.logAndEnforce(rule, func() audit.Record {
		record := m.redactor.record(e)
		if e.FileUnknown || e.ArgsUnknown {
			addDetail(&record, detailUnreadable)
		}
		return record
	})
}

// logsWithoutRule reports whether an event is logged even if it matches no rule.
func (m *Monitor) logsWithoutRule(e backends.Event) bool {
	if e.FileUnknown || e.ArgsUnknown {
		return true
	}
	if !slices.Contains(m.Events, e.Kind) {
		return false
	}
	return e.Kind != policy.EventWrite || m.LogsWrite(e.File) || m.LogsWrite(e.Resolved)
}

// Blocked handles a number of attempts that the egress mode has blocked.
func (m *Monitor) Blocked(attempts int) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()

	rule := m.match(backends.Event{Kind: policy.EventEgress}, attempts)
	if rule != nil {
		m.logAndEnforce(rule, func() audit.Record { return audit.Record{Event: audit.Threshold} })
	}
}

// Close stops the sampling, reports any dropped events, and returns the container's resource usage. It takes a last
// reading with readUsage, and falls back on the earlier ones if the cgroup is already gone.
func (m *Monitor) Close(readUsage func() backends.ResourceUsage) backends.ResourceUsage {
	if m == nil {
		return backends.ResourceUsage{}
	}
	close(m.stop)
	m.saveLogged()
	m.keepDropped()
	return m.updateUsage(readUsage())
}
