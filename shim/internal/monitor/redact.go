package monitor

import (
	"regexp"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

const (
	redacted = "[redacted]"
	// maxText bounds each path in a record, and all its arguments together.
	maxText = 2048
	// maxSearched is how much of a path or a command line is searched. It is more than is shown, so that a secret is
	// still found if it only begins in what is shown.
	maxSearched = 4 * maxText
)

// redactor makes records without the secrets that a workload may put in a command line or a path.
//
// Each way of finding secrets marks bytes of the original text, and the marked bytes are then replaced in one pass.
// So no replacement is searched again, and what an event costs depends on maxSearched alone, for given patterns.
type redactor struct {
	patterns []*regexp.Regexp
	values   valueSet
}

func (r *redactor) add(env []string) { r.values.add(env) }

// marks says which of the first bytes of a text are secret.
type marks []bool

func (m marks) hide(start, end int) {
	for i := start; i < min(end, len(m)); i++ {
		m[i] = true
	}
}

// find marks the secrets in the start of words that are joined by one byte each.
func (r *redactor) find(words []string) marks {
	separated := joinStart(words)
	spaced := strings.ReplaceAll(separated, "\x00", " ")
	hidden := make(marks, min(len(spaced), maxText))
	// These see the whole command line, so that a pattern can cover an option and its value, and a value is found
	// after a shell has split it.
	r.values.mark(spaced, hidden)
	for _, pattern := range r.patterns {
		for _, match := range pattern.FindAllStringIndex(spaced, len(hidden)+1) {
			hidden.hide(match[0], match[1])
		}
	}
	markShapes(separated, hidden)
	return hidden
}

// joinStart returns the first maxSearched bytes of words, with a NUL between each two.
func joinStart(words []string) string {
	var line strings.Builder
	for i, word := range words {
		if i > 0 {
			line.WriteByte(0)
		}
		line.WriteString(word[:min(len(word), maxSearched-line.Len())])
		if line.Len() == maxSearched {
			break
		}
	}
	return line.String()
}

// replace returns as much of word as hidden has marks for and room allows, without its secrets.
func replace(word string, hidden marks, room int) string {
	var text strings.Builder
	for i := range len(word) {
		switch {
		case i == len(hidden) || text.Len() >= room:
			return text.String() + "..."
		case !hidden[i]:
			text.WriteByte(word[i])
		case i == 0 || !hidden[i-1]:
			text.WriteString(redacted)
		}
	}
	return text.String()
}

func (r *redactor) path(path string) string { return replace(path, r.find([]string{path}), maxText) }

func (r *redactor) args(args []string) (clean []string) {
	hidden := r.find(args)
	start, room := 0, maxText
	for _, arg := range args {
		if room <= 0 || start > len(hidden) {
			return append(clean, "...")
		}
		text := replace(arg, hidden[start:], room)
		clean = append(clean, text)
		start += len(arg) + 1
		room -= len(text) + len(`"",`)
	}
	return clean
}

func (r *redactor) record(e backends.Event) audit.Record {
	record := audit.Record{Event: e.Kind, Process: &audit.Process{Pid: e.Pid, Parent: e.Parent, UID: e.UID}}
	if e.Resolved != e.File {
		record.Resolved = r.path(e.Resolved)
	}
	switch e.Kind {
	case policy.EventExec:
		record.Program, record.Args, record.Cwd = r.path(e.File), r.args(e.Args), r.path(e.Cwd)
		if e.Refused {
			record.Detail = "permission denied"
		}
	case policy.EventWrite:
		record.Path = r.path(e.File)
	case policy.EventConnect:
		record.Address, record.Port = e.Address.Addr().WithZone(""), e.Address.Port()
	}
	if r.values.overflowed && e.Kind != policy.EventConnect {
		record.Detail = strings.TrimPrefix(record.Detail+"; "+tooManyValues, "; ")
	}
	return record
}
