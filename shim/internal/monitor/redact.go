package monitor

import (
	"regexp"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

const (
	redacted = "[redacted]"
	// maxText bounds each path in a record, and all its arguments together.
	maxText = 2048
	// A shorter value would be found in every other word.
	minSecret  = 6
	maxSecrets = 1024
)

// plainVariables hold nothing secret, and their values are part of many paths.
var plainVariables = []string{"PATH", "HOME", "PWD", "TERM", "LANG", "LC_ALL", "HOSTNAME", "USER", "SHELL", "TMPDIR"}

// redactor makes records without the secrets that a workload may put in a command line or a path.
type redactor struct {
	patterns []*regexp.Regexp
	// secrets has the longest first, since one may contain another.
	secrets []string
}

func (r *redactor) add(env []string) {
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if len(value) >= minSecret && !slices.Contains(plainVariables, name) && !slices.Contains(r.secrets, value) && len(r.secrets) < maxSecrets {
			r.secrets = append(r.secrets, value)
		}
	}
	slices.SortFunc(r.secrets, func(a, b string) int { return len(b) - len(a) })
}

func (r *redactor) conceal(text string) string {
	for _, secret := range r.secrets {
		text = strings.ReplaceAll(text, secret, redacted)
	}
	return text
}

func shorten(text string, size int) string {
	if len(text) > size {
		return text[:size] + "..."
	}
	return text
}

// args matches the patterns against the whole command line, so that one can cover an option and its value.
func (r *redactor) args(args []string) (clean []string) {
	line := strings.Join(args, " ")
	hidden := make([]bool, len(line)+1)
	for _, pattern := range r.patterns {
		for _, match := range pattern.FindAllStringIndex(line, -1) {
			for i := match[0]; i < match[1]; i++ {
				hidden[i] = true
			}
		}
	}
	room := maxText
	for _, arg := range args {
		if room <= 0 {
			return append(clean, "...")
		}
		var text strings.Builder
		for i := range len(arg) {
			if !hidden[i] {
				text.WriteByte(arg[i])
			} else if i == 0 || !hidden[i-1] {
				text.WriteString(redacted)
			}
		}
		clean = append(clean, shorten(r.conceal(text.String()), room))
		hidden, room = hidden[len(arg)+1:], room-text.Len()-len(`"",`)
	}
	return clean
}

func (r *redactor) record(e backends.Event) audit.Record {
	clean := func(path string) string { return shorten(r.conceal(path), maxText) }
	record := audit.Record{Event: e.Kind, Process: &audit.Process{Pid: e.Pid, Parent: e.Parent, UID: e.UID}}
	if e.Resolved != e.File {
		record.Resolved = clean(e.Resolved)
	}
	switch e.Kind {
	case policy.EventExec:
		record.Program, record.Args, record.Cwd = clean(e.File), r.args(e.Args), clean(e.Cwd)
		if e.Refused {
			record.Detail = "permission denied"
		}
	case policy.EventWrite:
		record.Path = clean(e.File)
	case policy.EventConnect:
		record.Address, record.Port = e.Address.Addr().WithZone(""), e.Address.Port()
	}
	return record
}
