package monitor

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// This file matches events against rules and enforces them. Callers of its methods must hold Monitor.mu.

// These are values of a record's Detail.
const (
	// detailUnreadable marks an event whose path or arguments the backend could not read completely.
	detailUnreadable = "could not be read whole"
	// detailDenied marks an exec that the backend refused.
	detailDenied = "permission denied"
)

var severity = map[string]int{policy.ActionLog: 1, policy.ActionDeny: 2, policy.ActionKill: 3}

// match returns the most severe rule that the given number of occurrences of an event triggers, or nil.
// It also counts the occurrences towards the rules that have a threshold.
func (m *Monitor) match(e backends.Event, occurrences int) *policy.MonitorRule {
	var strictest *policy.MonitorRule
	for i := range m.Rules {
		rule := &m.Rules[i]
		if rule.Event != e.Kind || !m.couldMatch(*rule, e) {
			continue
		}
		// Another program that only has a denied program's name was not stopped, so it must not be logged as denied.
		if rule.Action == policy.ActionDeny && !e.Refused && !slices.Contains(m.Hidden, e.Resolved) {
			continue
		}
		if rule.Count > 0 {
			reached := m.countMatches(i, occurrences)
			if !reached {
				continue
			}
		}
		if strictest == nil || severity[rule.Action] > severity[strictest.Action] {
			strictest = rule
		}
	}
	return strictest
}

// couldMatch reports whether an event meets a rule's conditions. Unless LogUnreadable is set, a condition on a field
// that could not be read counts as met. Otherwise a workload could evade the rule with an overlong path or command line.
func (m *Monitor) couldMatch(rule policy.MonitorRule, e backends.Event) bool {
	if e.FileUnknown && !m.LogUnreadable {
		rule.Files = nil
	}
	if e.ArgsUnknown && !m.LogUnreadable {
		rule.Args = nil
	}
	// For an exec whose arguments are unreadable, gVisor reports only the program's base name.
	if e.ArgsUnknown && !strings.Contains(e.File, "/") {
		rule.Files = slices.Clone(rule.Files)
		for i, glob := range rule.Files {
			rule.Files[i] = path.Base(glob)
		}
	}
	return rule.Matches([]string{e.File, e.Resolved}, e.Args, e.Address)
}

// countMatches adds matches to a rule's sliding window, and reports whether the rule's count is reached.
// Reaching the count empties the window.
func (m *Monitor) countMatches(ruleIndex, matches int) bool {
	now := time.Now()
	rule := &m.Rules[ruleIndex]
	window := m.windows[ruleIndex]
	for len(window) > 0 && now.Sub(window[0]) > rule.Within {
		window = window[1:]
	}
	if int64(len(window)+matches) >= rule.Count {
		delete(m.windows, ruleIndex)
		return true
	}
	m.windows[ruleIndex] = append(window, slices.Repeat([]time.Time{now}, matches)...)
	return false
}

// logAndEnforce logs an event, and enforces the rule that it triggered. rule may be nil.
// The event that kills the sandbox is exempt from the log's limits, so that a flood cannot hide it.
func (m *Monitor) logAndEnforce(rule *policy.MonitorRule, makeRecord func() audit.Record) {
	if rule != nil && rule.Action == policy.ActionKill && !m.killed {
		record := withRule(makeRecord(), rule)
		m.kill(fmt.Sprintf("killed by the rule '%s': %s", rule.Name, killCause(record, rule)))
		m.callbacks.Keep(record)
		return
	}
	m.logWithinLimits(func() audit.Record { return withRule(makeRecord(), rule) })
}

// withRule adds the rule that an event triggered, if any, to the event's record.
func withRule(record audit.Record, rule *policy.MonitorRule) audit.Record {
	if rule == nil {
		return record
	}
	record.Rule, record.Action = rule.Name, rule.Action
	if rule.Count > 0 {
		record.Detail = fmt.Sprintf("%d %s events within %s", rule.Count, rule.Event, rule.Within)
	}
	return record
}

// addDetail appends one more note to a record's Detail.
func addDetail(record *audit.Record, detail string) {
	if record.Detail != "" {
		record.Detail += "; "
	}
	record.Detail += detail
}

// killCause describes the event in a record, for the reason that is given for a kill.
func killCause(record audit.Record, rule *policy.MonitorRule) string {
	if rule.Count > 0 || record.Event == audit.Threshold {
		return record.Detail
	}
	event := strings.TrimSpace(record.Event + " " + record.Subject())
	if strings.HasSuffix(record.Detail, detailUnreadable) {
		return event + ", which " + detailUnreadable + " (see monitor.on_unreadable)"
	}
	return event
}

// handleLostEvents counts the events that the backend failed to deliver. Any of them could have triggered a kill
// rule, so such a rule fails closed.
func (m *Monitor) handleLostEvents(e backends.Event) {
	for _, rule := range m.Rules {
		affected := rule.Event == e.Kind || (e.Kind == "" && slices.Contains(m.Reported(), rule.Event))
		if affected && rule.Action == policy.ActionKill {
			m.kill(fmt.Sprintf("killed by the rule '%s': events were lost before it could judge them", rule.Name))
		}
	}
	m.drop(e.Lost)
}

// kill kills the sandbox, unless it has done so already.
func (m *Monitor) kill(reason string) {
	if !m.killed {
		m.killed = true
		m.callbacks.Kill(reason)
	}
}
