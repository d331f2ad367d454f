package cli

import (
	"bufio"
	"cmp"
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
	// maxLines is the most that one part of a story shows.
	maxLines = 40
	// maxPids is how many of a run's latest processes are known as parents, at the least.
	maxPids = 4096
	// maxHeld is how many bytes the stories take before the oldest is printed, even if its run has not ended.
	maxHeld = 12 << 20
	// What a story, one of its lines and a PID are taken to cost beside their text, in bytes.
	storyOverhead, lineOverhead, pidOverhead = 512, 128, 48
)

// runKey names a container. Its runs follow one another.
type runKey struct{ namespace, id string }

// stories sorts records by the run that they belong to. A log can be larger than memory, so a story keeps only
// the text that it will show, and describes a record only if it will show it.
type stories struct {
	out *bufio.Writer
	// held has those that are not printed yet, oldest first, and size is what they take.
	held    []*story
	size    int
	current map[runKey]*story
	// latest has had the latest record, and so most often gets the next.
	latest  *story
	printed bool
	scratch []byte
}

// story is one run of one container, in brief.
type story struct {
	key  runKey
	size int
	// opening has the lines of the decisions, and closing those of the exits.
	opening, closing              []byte
	admits, refusals, execExits   int
	processes                     tree
	destinations, writes, denials tally
	dropped, missed               int
}

func (all *stories) add(r *audit.Record) error {
	key := runKey{r.Namespace, r.ID}
	s := all.latest
	if s == nil || s.key != key {
		s = all.current[key]
	}
	if s == nil || r.Request == "create" {
		s = &story{key: runKey{strings.Clone(r.Namespace), strings.Clone(r.ID)}, size: storyOverhead}
		all.current[s.key] = s
		all.held = append(all.held, s)
		all.size += s.size
	}
	all.latest = s
	before := s.size
	s.add(r, all.fingerprint(r))
	all.size += s.size - before
	for all.size > maxHeld {
		if err := all.printOldest(); err != nil {
			return err
		}
	}
	return nil
}

var fingerprintSeed = maphash.MakeSeed()

// fingerprint is equal for events that are described alike.
func (all *stories) fingerprint(r *audit.Record) uint64 {
	key := all.scratch[:0]
	add := func(texts ...string) {
		for _, text := range texts {
			key = append(key, 0)
			key = append(key, text...)
		}
	}
	add(r.Event, r.Program, r.Path)
	if len(r.Args) > 1 {
		add(r.Args[1:]...)
	}
	if r.Action != "" || r.Rule != "" || r.Detail != "" {
		add(r.Action, r.Rule, r.Detail, r.Protocol, r.Name)
		add(r.Allow...)
	}
	if r.Address.IsValid() {
		key, _ = r.Address.AppendBinary(key) // it never fails
	}
	key = binary.AppendVarint(key, int64(r.Port)+int64(r.Dropped)<<16)
	all.scratch = key
	return maphash.Bytes(fingerprintSeed, key)
}

func (s *story) add(r *audit.Record, fingerprint uint64) {
	s.dropped += r.Dropped
	s.missed += r.Missed
	r.Missed = 0 // the story gives the sum
	if r.Rule != "" && r.Request == "" || r.Action == network.Blocked || r.Action == network.WouldBlock {
		s.size += s.denials.add(r, fingerprint, describeEvent)
	}
	switch r.Event {
	case audit.Admit:
		s.keep(&s.opening, &s.admits, r)
	case audit.Refuse:
		s.keep(&s.opening, &s.refusals, r)
	case audit.ExecExit:
		s.keep(&s.closing, &s.execExits, r)
	case audit.Exit:
		s.keep(&s.closing, new(int), r)
	case policy.EventExec:
		if r.Process != nil && r.Action != policy.ActionDeny {
			s.size += s.processes.add(r, fingerprint)
		}
	case policy.EventConnect:
		s.size += s.destinations.add(r, fingerprint, (*audit.Record).Subject)
	case policy.EventWrite:
		s.size += s.writes.add(r, fingerprint, (*audit.Record).Subject)
	case audit.Egress:
		if r.Action == network.Allowed {
			s.size += s.destinations.add(r, fingerprint, describeEvent)
		}
	}
}

// keep counts a record, and adds its lines to text if it is among the first of those that count counts.
func (s *story) keep(text *[]byte, count *int, r *audit.Record) {
	*count++
	if *count <= maxLines {
		before := cap(*text)
		*text = appendRecord(slices.Grow(*text, lineOverhead), r)
		s.size += cap(*text) - before
	}
}

// line is a line of a story, and how often it came.
type line struct {
	fingerprint uint64
	text        string
	times       int
}

func (l line) String() string {
	if l.times > 1 {
		return fmt.Sprintf("%s  (%d times)", l.text, l.times)
	}
	return l.text
}

// tally counts lines, in the order in which they first came.
type tally struct {
	lines []line
	more  int
}

// add returns how many bytes the tally has grown by.
func (t *tally) add(r *audit.Record, fingerprint uint64, describe func(*audit.Record) string) int {
	for i := range t.lines {
		if t.lines[i].fingerprint == fingerprint {
			t.lines[i].times++
			return 0
		}
	}
	if len(t.lines) == maxLines {
		t.more++
		return 0
	}
	// A record's strings are parts of its whole line, which they would keep in memory.
	text := strings.Clone(describe(r))
	t.lines = append(t.lines, line{fingerprint, text, 1})
	return len(text) + lineOverhead
}

// branch is a command line, and those that it started. Equal neighbours are one branch.
type branch struct {
	line
	children []*branch
}

// tree has the first command lines of a run, and counts the rest.
type tree struct {
	root     branch
	branches int
	// rest stands for all that are not shown.
	rest branch
	// recent and older have the latest program of each PID. When recent is full, it takes the place of older.
	recent, older map[int]*branch
}

// add returns how many bytes the tree has grown by.
func (t *tree) add(r *audit.Record, fingerprint uint64) (grown int) {
	pids := len(t.recent) + len(t.older)
	// A process that goes on to another program is shown under its earlier one.
	parent := t.find(r.Pid)
	if parent == nil {
		parent = cmp.Or(t.find(r.Parent), &t.root)
	}
	b := &t.rest
	i := slices.IndexFunc(parent.children, func(b *branch) bool { return b.fingerprint == fingerprint })
	if i >= 0 {
		b = parent.children[i]
	} else if t.branches < maxLines {
		b = &branch{line: line{fingerprint: fingerprint, text: strings.Clone(commandLine(r))}}
		parent.children = append(parent.children, b)
		t.branches++
		grown = len(b.text) + lineOverhead
	}
	b.times++
	t.remember(r.Pid, b)
	return grown + (len(t.recent)+len(t.older)-pids)*pidOverhead
}

func (t *tree) find(pid int) *branch {
	b := t.recent[pid]
	if b == nil {
		b = t.older[pid]
		if b != nil {
			t.remember(pid, b)
		}
	}
	return b
}

func (t *tree) remember(pid int, b *branch) {
	if len(t.recent) == maxPids {
		t.recent, t.older = t.older, t.recent
		clear(t.recent)
	}
	if t.recent == nil {
		t.recent = map[int]*branch{}
	}
	t.recent[pid] = b
}

func (b *branch) draw(into *tally, depth int) {
	for _, child := range b.children {
		into.lines = append(into.lines, line{text: strings.Repeat("  ", depth) + child.text, times: child.times})
		child.draw(into, depth+1)
	}
}

func (all *stories) printAll() error {
	for len(all.held) > 0 {
		if err := all.printOldest(); err != nil {
			return err
		}
	}
	return nil
}

func (all *stories) printOldest() error {
	s := all.held[0]
	all.held[0] = nil
	all.held = all.held[1:]
	all.size -= s.size
	all.latest = nil
	if all.current[s.key] == s {
		delete(all.current, s.key)
	}
	text := all.scratch[:0]
	if all.printed {
		text = append(text, '\n')
	}
	all.printed = true
	all.scratch = s.appendTo(text)
	_, err := all.out.Write(all.scratch)
	return err
}

func (s *story) appendTo(text []byte) []byte {
	text = append(text, s.opening...)
	text = appendUnshown(text, audit.Admit, s.admits)
	text = appendUnshown(text, audit.Refuse, s.refusals)
	processes := tally{more: s.processes.rest.times}
	s.processes.root.draw(&processes, 0)
	text = processes.appendTo(text, "processes")
	text = s.destinations.appendTo(text, "destinations")
	text = s.writes.appendTo(text, "files written")
	text = s.denials.appendTo(text, "denials and rules")
	if s.dropped > 0 {
		text = appendLine(text, "  ", describeDropped(s.dropped))
	}
	if s.missed > 0 {
		text = appendLine(text, "  ", describeMissed(s.missed))
	}
	text = appendUnshown(text, audit.ExecExit, s.execExits)
	return append(text, s.closing...)
}

func appendUnshown(text []byte, event string, records int) []byte {
	if records <= maxLines {
		return text
	}
	return fmt.Appendf(text, "  %d more %s records are shown by --event %[2]s\n", records-maxLines, event)
}

func (t *tally) appendTo(text []byte, title string) []byte {
	if len(t.lines) > 0 {
		text = appendLine(text, "  ", title)
	}
	for _, l := range t.lines {
		text = appendLine(text, "    ", l.String())
	}
	if t.more > 0 {
		text = fmt.Appendf(text, "    and %d more\n", t.more)
	}
	return text
}
