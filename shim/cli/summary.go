package cli

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

const (
	// maxSectionEntries is how many entries one section of a summary shows. The rest are only counted.
	maxSectionEntries = 40
	// maxPendingBytes limits the memory of the summaries that have not been printed. Above it, the oldest is printed
	// even if its run has not ended.
	maxPendingBytes = 12 << 20
)

// These estimate the memory, in bytes, that a summary, a line and a tracked PID take in addition to their text.
const (
	summaryOverhead = 512
	lineOverhead    = 128
	pidOverhead     = 48
)

// containerKey identifies a container. A container can run many times, but its runs never overlap.
type containerKey struct{ namespace, id string }

// summarizer groups audit records by run, and prints a summary of each run. A run lasts from one create request of a
// container until the next.
//
// A log can be larger than memory, so a summary keeps only the text that it will print, and formats a record only if
// it will print it.
type summarizer struct {
	out *bufio.Writer
	// pending holds the summaries that have not been printed, oldest first, and pendingBytes is their total size.
	pending      []*runSummary
	pendingBytes int
	// current holds the pending summary of each container's latest run.
	current map[containerKey]*runSummary
	// last is the summary that got the previous record. It usually gets the next too, which saves a map lookup.
	last       *runSummary
	printedAny bool
	scratch    []byte
}

func (z *summarizer) add(r *audit.Record) error {
	s := z.summaryFor(r)
	before := s.size
	s.add(r, z.fingerprint(r))
	z.pendingBytes += s.size - before

	for z.pendingBytes > maxPendingBytes {
		if err := z.printOldest(); err != nil {
			return err
		}
	}
	return nil
}

// summaryFor returns the summary of the run that a record belongs to, and starts one if necessary.
func (z *summarizer) summaryFor(r *audit.Record) *runSummary {
	key := containerKey{r.Namespace, r.ID}
	s := z.last
	if s == nil || s.key != key {
		s = z.current[key]
	}

	if s == nil || r.Request == "create" {
		s = &runSummary{key: containerKey{strings.Clone(r.Namespace), strings.Clone(r.ID)}, size: summaryOverhead}
		z.current[s.key] = s
		z.pending = append(z.pending, s)
		z.pendingBytes += s.size
	}
	z.last = s
	return s
}

var fingerprintSeed = maphash.MakeSeed()

// fingerprint hashes the fields that an event's description is made from, so that a repeated event is recognized
// without formatting it.
func (z *summarizer) fingerprint(r *audit.Record) uint64 {
	key := z.scratch[:0]
	add := func(texts ...string) {
		for _, text := range texts {
			key = append(key, 0)
			key = append(key, text...)
		}
	}

	add(r.Event, r.Program, r.Path, r.Name)
	if len(r.Args) > 1 {
		add(r.Args[1:]...)
	}
	if r.Action != "" || r.Rule != "" || r.Detail != "" {
		add(r.Action, r.Rule, r.Detail, r.Protocol)
		add(r.Allow...)
		add(r.AllowPrivate...)
	}
	if r.Event == audit.HTTP {
		add(r.Method, r.Host)
		add(r.Secrets...)
		key = binary.AppendVarint(key, int64(r.Status))
		add(r.Tools...)
	}
	if r.Address.IsValid() {
		key, _ = r.Address.AppendBinary(key) // It never fails.
	}
	key = binary.AppendVarint(key, int64(r.Port)+int64(r.Dropped)<<16)

	z.scratch = key
	return maphash.Bytes(fingerprintSeed, key)
}

func (z *summarizer) printAll() error {
	for len(z.pending) > 0 {
		if err := z.printOldest(); err != nil {
			return err
		}
	}
	return nil
}

func (z *summarizer) printOldest() error {
	s := z.pending[0]
	z.pending[0] = nil
	z.pending = z.pending[1:]
	z.pendingBytes -= s.size
	z.last = nil
	if z.current[s.key] == s {
		delete(z.current, s.key)
	}

	text := z.scratch[:0]
	if z.printedAny {
		text = append(text, '\n')
	}
	z.printedAny = true
	z.scratch = s.appendTo(text)
	_, err := z.out.Write(z.scratch)
	return err
}

// runSummary is what happened in one run of one container.
type runSummary struct {
	key containerKey
	// size estimates the summary's memory, in bytes.
	size int

	// decisions and exits hold formatted records. They are printed first and last. A change to the egress rules counts
	// as a decision.
	decisions, exits []byte
	// These count all records of their kind, printed or not.
	admits, refusals, networkChanges, covers, execExits int

	processes                               processTree
	destinations, requests, writes, denials section
	dropped, missed                         int
}

// denialActions are the actions of the egress and http events that a summary lists among the denials.
var denialActions = []string{network.Blocked, network.WouldBlock, network.Failed, network.Placeholder}

func (s *runSummary) add(r *audit.Record, fingerprint uint64) {
	s.dropped += r.Dropped
	s.missed += r.Missed
	r.Missed = 0 // The summary prints the total, so appendRecord must not print it for each record.

	matchedMonitorRule := r.Rule != "" && r.Request == "" && r.Event != audit.HTTP
	if matchedMonitorRule || slices.Contains(denialActions, r.Action) {
		s.size += s.denials.add(r, fingerprint, describeEvent)
	}

	switch r.Event {
	case audit.Admit:
		s.admits++
		if s.admits <= maxSectionEntries {
			s.decisions = s.appendRecord(s.decisions, r)
		}
	case audit.Refuse:
		s.refusals++
		if s.refusals <= maxSectionEntries {
			s.decisions = s.appendRecord(s.decisions, r)
		}
	case audit.Network:
		s.networkChanges++
		if s.networkChanges <= maxSectionEntries {
			s.decisions = s.appendRecord(s.decisions, r)
		}
	case audit.ReadOnly:
		s.covers++
		if s.covers <= maxSectionEntries {
			s.decisions = s.appendRecord(s.decisions, r)
		}
	case audit.ExecExit:
		s.execExits++
		if s.execExits <= maxSectionEntries {
			s.exits = s.appendRecord(s.exits, r)
		}
	case audit.Grace, audit.Exit:
		s.exits = s.appendRecord(s.exits, r)
	case policy.EventExec:
		if r.Process != nil && r.Action != policy.ActionDeny {
			s.size += s.processes.add(r, fingerprint)
		}
	case policy.EventConnect:
		s.size += s.destinations.add(r, fingerprint, describeConnect)
	case policy.EventWrite:
		s.size += s.writes.add(r, fingerprint, (*audit.Record).Subject)
	case audit.HTTP:
		if r.Action == network.Allowed {
			s.size += s.requests.add(r, fingerprint, describeRequest)
		}
	case audit.Egress:
		if r.Action == network.Allowed {
			s.size += s.destinations.add(r, fingerprint, describeEvent)
		}
	}
}

// appendRecord formats a record into one of the summary's buffers, and adds the buffer's growth to its size.
func (s *runSummary) appendRecord(text []byte, r *audit.Record) []byte {
	before := cap(text)
	text = appendRecord(slices.Grow(text, lineOverhead), r)
	s.size += cap(text) - before
	return text
}

// appendTo formats the whole summary.
func (s *runSummary) appendTo(text []byte) []byte {
	text = append(text, s.decisions...)
	text = appendOmittedCount(text, audit.Admit, s.admits)
	text = appendOmittedCount(text, audit.Refuse, s.refusals)
	text = appendOmittedCount(text, audit.Network, s.networkChanges)
	text = appendOmittedCount(text, audit.ReadOnly, s.covers)

	processes := s.processes.section()
	text = processes.appendTo(text, "processes")
	text = s.destinations.appendTo(text, "destinations")
	text = s.requests.appendTo(text, "requests")
	text = s.writes.appendTo(text, "files written")
	text = s.denials.appendTo(text, "denials and rules")

	if s.dropped > 0 {
		text = appendLine(text, "  ", describeDropped(s.dropped))
	}
	if s.missed > 0 {
		text = appendLine(text, "  ", describeMissed(s.missed))
	}

	text = appendOmittedCount(text, audit.ExecExit, s.execExits)
	return append(text, s.exits...)
}

// appendOmittedCount says how many of the total records of an event the summary leaves out, if any.
func appendOmittedCount(text []byte, event string, total int) []byte {
	if total <= maxSectionEntries {
		return text
	}
	return fmt.Appendf(text, "  %d more %s records are shown by --event %[2]s\n", total-maxSectionEntries, event)
}

// countedLine is the description of an event, and how many times that event occurred.
type countedLine struct {
	fingerprint uint64
	text        string
	count       int
}

func (l countedLine) String() string {
	if l.count > 1 {
		return fmt.Sprintf("%s  (%d times)", l.text, l.count)
	}
	return l.text
}

// section is one list in a summary. It holds distinct events, in the order of their first occurrence.
type section struct {
	lines []countedLine
	// omitted counts the events that found the section full.
	omitted int
}

// add counts an event, and returns how many bytes the section has grown by.
func (s *section) add(r *audit.Record, fingerprint uint64, describe func(*audit.Record) string) int {
	for i := range s.lines {
		if s.lines[i].fingerprint == fingerprint {
			s.lines[i].count++
			return 0
		}
	}
	if len(s.lines) == maxSectionEntries {
		s.omitted++
		return 0
	}

	// A record's strings are substrings of its line, so without the copy they would keep the whole line alive.
	text := strings.Clone(describe(r))
	s.lines = append(s.lines, countedLine{fingerprint: fingerprint, text: text, count: 1})
	return len(text) + lineOverhead
}

func (s *section) appendTo(text []byte, title string) []byte {
	if len(s.lines) > 0 {
		text = appendLine(text, "  ", title)
	}
	for _, line := range s.lines {
		text = appendLine(text, "    ", line.String())
	}
	if s.omitted > 0 {
		text = fmt.Appendf(text, "    and %d more\n", s.omitted)
	}
	return text
}
