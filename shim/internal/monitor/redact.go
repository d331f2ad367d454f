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
	// maxText is the maximum size in bytes of each path in a record, and of all its arguments together.
	maxText = 2048
	// maxSearched is how many bytes of a path or a command line are searched. It exceeds maxText, so that a secret is
	// still found when only its start would be logged.
	maxSearched = 4 * maxText
)

// redactor builds records without the secrets that a workload may put in a command line or a path.
//
// Each detector marks bytes of the original text, and the marked bytes are then replaced in a single pass. A
// replacement is therefore never searched again, and for a given set of patterns, maxSearched bounds an event's cost.
type redactor struct {
	// patterns are the policy's monitor.redact.
	patterns []*regexp.Regexp
	values   valueSet
}

func (r *redactor) addEnv(env []string) { r.values.add(env) }

// secretMask has one element for each of the first bytes of a text, which is true if that byte is secret.
type secretMask []bool

func (m secretMask) hide(start, end int) {
	for i := start; i < min(end, len(m)); i++ {
		m[i] = true
	}
}

// findSecrets returns the mask for the first maxText bytes of the words, joined with one separator byte between them.
func (r *redactor) findSecrets(words []string) secretMask {
	separated := joinPrefix(words)
	spaced := strings.ReplaceAll(separated, "\x00", " ")
	hidden := make(secretMask, min(len(spaced), maxText))

	// Values and patterns are matched against the whole command line rather than each word. A pattern can then cover
	// an option and its value, and a value is found even after a shell has split it into words.
	r.values.mark(spaced, hidden)
	for _, pattern := range r.patterns {
		for _, match := range pattern.FindAllStringIndex(spaced, len(hidden)+1) {
			hidden.hide(match[0], match[1])
		}
	}
	markCredentials(separated, hidden)
	return hidden
}

// joinPrefix returns the first maxSearched bytes of the words, joined with NUL bytes.
func joinPrefix(words []string) string {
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

// applyMask replaces each run of secret bytes in word with the redaction marker. It truncates the result with "..."
// where the mask ends, or once the result has reached room bytes.
func applyMask(word string, hidden secretMask, room int) string {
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

// path returns a redacted and truncated path.
func (r *redactor) path(path string) string {
	hidden := r.findSecrets([]string{path})
	return applyMask(path, hidden, maxText)
}

// args returns a redacted and truncated command line.
func (r *redactor) args(args []string) (clean []string) {
	hidden := r.findSecrets(args)
	start, room := 0, maxText
	for _, arg := range args {
		if room <= 0 || start > len(hidden) {
			return append(clean, "...")
		}
		text := applyMask(arg, hidden[start:], room)
		clean = append(clean, text)
		start += len(arg) + 1
		room -= len(text) + len(`"",`) // Counting the JSON syntax also bounds the number of empty arguments.
	}
	return clean
}

// record returns the audit record for an event.
func (r *redactor) record(e backends.Event) audit.Record {
	record := audit.Record{Event: e.Kind, Process: &audit.Process{Pid: e.Pid, Parent: e.Parent, UID: e.UID}}
	if e.Resolved != e.File {
		record.Resolved = r.path(e.Resolved)
	}
	switch e.Kind {
	case policy.EventExec:
		record.Program = r.path(e.File)
		record.Args = r.args(e.Args)
		record.Cwd = r.path(e.Cwd)
		if e.Refused {
			record.Detail = detailDenied
		}
	case policy.EventWrite:
		record.Path = r.path(e.File)
	case policy.EventConnect:
		record.Address = e.Address.Addr().WithZone("")
		record.Port = e.Address.Port()
	}
	if r.values.overflowed && e.Kind != policy.EventConnect {
		addDetail(&record, detailTooManyValues)
	}
	return record
}
