package monitor

import (
	"time"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// A container's events are logged at up to this rate. The excess is dropped and counted.
const (
	eventsPerSecond = 2000
	eventBurst      = 5000
)

// Reports of dropped events back off exponentially, so that they cannot flood the log themselves.
const (
	firstFlushDelay = time.Second
	maxFlushDelay   = time.Hour
)

// logWithinLimits logs an event if MaxLog and the rate limit allow it, and otherwise counts it as dropped.
// The caller must hold mu.
func (m *Monitor) logWithinLimits(makeRecord func() audit.Record) {
	allowed := m.logged < m.MaxLog && m.limiter.Allow()
	if !allowed {
		m.drop(1)
		return
	}
	size, err := m.callbacks.Log(makeRecord())
	if err != nil {
		m.drop(1)
		return
	}
	m.logged += int64(size)
}

// drop counts events that were not logged. The caller must hold mu.
func (m *Monitor) drop(events int) {
	m.dropped += events
	if m.KillOnFlood {
		m.kill("killed because not all its events could be logged")
	}
	m.scheduleFlush()
}

// scheduleFlush schedules flushDropped, unless it is already pending. The caller must hold mu.
func (m *Monitor) scheduleFlush() {
	if m.flushTimer == nil {
		m.flushTimer = time.AfterFunc(m.flushDelay, m.flushDropped)
		m.flushDelay = min(2*m.flushDelay, maxFlushDelay)
	}
}

// flushDropped logs the number of dropped events. If the log's disk is full, it keeps the count and retries later.
func (m *Monitor) flushDropped() {
	m.mu.Lock()
	defer m.mu.Unlock()

	m.flushTimer = nil
	if m.dropped == 0 {
		return
	}
	_, err := m.callbacks.Log(droppedRecord(m.dropped))
	if err != nil {
		log.L.WithError(err).Warnf("%d events are missing from the audit log so far", m.dropped)
		m.scheduleFlush()
		return
	}
	m.dropped = 0
}

// keepDropped is the final flush. It cannot retry, so it uses Keep.
func (m *Monitor) keepDropped() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dropped > 0 {
		m.callbacks.Keep(droppedRecord(m.dropped))
		m.dropped = 0
	}
}

func droppedRecord(events int) audit.Record {
	record := audit.Record{Event: audit.Dropped}
	record.Dropped = events
	return record
}

// saveLogged stores how much of MaxLog has been used, if that has changed.
func (m *Monitor) saveLogged() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.logged != m.saved && m.callbacks.SaveLogged != nil {
		m.callbacks.SaveLogged(m.logged)
		m.saved = m.logged
	}
}
