package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// maxLines is the most that one part of a story shows.
const maxLines = 40

// story is one run of one container, in brief.
type story struct {
	// opening has the decisions, and closing the exits.
	opening, closing []audit.Record
	processes        branch
	// living has the latest program of each PID.
	living                        map[int]*branch
	destinations, writes, denials tally
	dropped                       int
}

// branch is a command line, and those that it started. Equal neighbours are one branch.
type branch struct {
	text     string
	times    int
	children []*branch
}

// tally counts lines, in the order in which they first came.
type tally struct {
	lines []string
	times map[string]int
	more  int
}

func (t *tally) add(line string) {
	switch {
	case t.times[line] > 0:
	case len(t.lines) == maxLines:
		t.more++
		return
	case t.times == nil:
		t.times = map[string]int{}
		fallthrough
	default:
		t.lines = append(t.lines, line)
	}
	t.times[line]++
}

func (t *tally) shown() (lines []string) {
	for _, line := range t.lines {
		lines = append(lines, counted(line, t.times[line]))
	}
	if t.more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more", t.more))
	}
	return lines
}

func counted(line string, times int) string {
	if times > 1 {
		return fmt.Sprintf("%s  (%d times)", line, times)
	}
	return line
}

// stories sorts records by the run that they belong to.
type stories struct {
	all     []*story
	current map[[2]string]*story
}

func (all *stories) add(r audit.Record) {
	key := [2]string{r.Namespace, r.ID}
	if all.current[key] == nil || r.Request == "create" {
		if all.current == nil {
			all.current = map[[2]string]*story{}
		}
		all.current[key] = &story{living: map[int]*branch{}}
		all.all = append(all.all, all.current[key])
	}
	all.current[key].add(r)
}

func (s *story) add(r audit.Record) {
	s.dropped += r.Dropped
	if r.Rule != "" && r.Request == "" || r.Action == egress.Blocked || r.Action == egress.WouldBlock {
		s.denials.add(describeEvent(r))
	}
	switch r.Event {
	case audit.Admit, audit.Refuse:
		s.opening = append(s.opening, r)
	case audit.Exit, audit.ExecExit:
		s.closing = append(s.closing, r)
	case policy.EventExec:
		if r.Process != nil && r.Action != policy.ActionDeny {
			s.addProcess(r)
		}
	case policy.EventConnect:
		s.destinations.add(r.Subject())
	case policy.EventWrite:
		s.writes.add(r.Subject())
	case audit.Egress:
		if r.Action == egress.Allowed {
			s.destinations.add(describeAttempt(r.Attempt))
		}
	}
}

func (s *story) addProcess(r audit.Record) {
	// A process that goes on to another program is shown under its earlier one.
	parent := cmp.Or(s.living[r.Pid], s.living[r.Parent], &s.processes)
	text := commandLine(r)
	latest := parent.children[max(0, len(parent.children)-maxLines):]
	if i := slices.IndexFunc(latest, func(b *branch) bool { return b.text == text }); i >= 0 {
		s.living[r.Pid] = latest[i]
	} else {
		s.living[r.Pid] = &branch{text: text}
		parent.children = append(parent.children, s.living[r.Pid])
	}
	s.living[r.Pid].times++
}

func (b *branch) draw(into *tally, depth int) {
	for _, child := range b.children {
		if len(into.lines) < maxLines {
			into.lines = append(into.lines, counted(strings.Repeat("  ", depth)+child.text, child.times))
		} else {
			into.more += child.times
		}
		child.draw(into, depth+1)
	}
}

// commandLine quotes each word that could be taken for several.
func commandLine(r audit.Record) string {
	words := append([]string{r.Program}, r.Args[min(1, len(r.Args)):]...)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, " '\"") || printable(word) != word {
			words[i] = strconv.Quote(word)
		}
	}
	if line := []rune(strings.Join(words, " ")); len(line) > 160 {
		return string(line[:160]) + "..."
	}
	return strings.Join(words, " ")
}

// describeEvent is for a record of what the workload did.
func describeEvent(r audit.Record) string {
	switch r.Event {
	case audit.Egress:
		return describeAttempt(r.Attempt)
	case audit.Dropped:
		return fmt.Sprintf("%d events came too fast to be logged", r.Dropped)
	}
	text := r.Subject()
	if r.Event == policy.EventExec {
		text = commandLine(r)
	}
	if r.Detail != "" {
		text = strings.TrimPrefix(text+": "+r.Detail, ": ")
	}
	if r.Rule != "" {
		text = fmt.Sprintf("%s, by the rule '%s': %s", r.Action, r.Rule, text)
	}
	return text
}

func (all *stories) print(w io.Writer) error {
	var text strings.Builder
	for i, s := range all.all {
		if i > 0 {
			text.WriteString("\n")
		}
		for _, r := range s.opening {
			_ = printRecord(&text, r)
		}
		var tree tally
		s.processes.draw(&tree, 0)
		for _, part := range []struct {
			title string
			tally
		}{{"processes", tree}, {"destinations", s.destinations}, {"files written", s.writes}, {"denials and rules", s.denials}} {
			if len(part.lines) > 0 {
				fmt.Fprintf(&text, "  %s\n", part.title)
			}
			for _, line := range part.shown() {
				fmt.Fprintf(&text, "    %s\n", printable(line))
			}
		}
		if s.dropped > 0 {
			fmt.Fprintf(&text, "  %d events came too fast to be logged\n", s.dropped)
		}
		for _, r := range s.closing {
			_ = printRecord(&text, r)
		}
	}
	_, err := io.WriteString(w, text.String())
	return err
}
