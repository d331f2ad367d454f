package policy

import (
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
)

// What a backend can report of a workload.
const (
	EventExec    = "exec"
	EventConnect = "connect"
	EventWrite   = "write"
)

// What a [MonitorRule] can watch besides those.
const (
	// EventEgress is a connection or query that the egress mode blocked.
	EventEgress = "egress"
	EventCPU    = "cpu"
)

// What a [MonitorRule] does.
const (
	ActionLog  = "log"
	ActionKill = "kill"
	ActionDeny = "deny"
)

var reportedEvents = []string{EventExec, EventConnect, EventWrite}

// Monitor is what is watched inside a sandbox.
type Monitor struct {
	// Events all go to the audit log. One that only a rule needs goes there when the rule matches.
	Events []string
	// Paths are the folders in which writes are logged. None means all but /dev, /proc and /sys.
	Paths  []string
	Redact []*regexp.Regexp
	Rules  []MonitorRule
	// MaxLog is how many bytes of events one container may add to the audit log.
	MaxLog int64
	// KillOnFlood ends a sandbox in place of dropping its events.
	KillOnFlood bool
	// LogUnreadable keeps a rule's condition from holding just because its subject could not be read.
	LogUnreadable bool
	// Hidden are the files to cover, so that the programs which rules deny cannot run.
	Hidden []string
	// Denied has, for each program that a rule denies, the one of those files that it leads to now.
	Denied map[string]string
}

// On reports whether anything is watched.
func (m *Monitor) On() bool { return len(m.Events)+len(m.Rules) > 0 }

// Needs reports whether an event is logged, or a rule looks at it.
func (m *Monitor) Needs(event string) bool {
	return slices.Contains(m.Events, event) || slices.ContainsFunc(m.Rules, func(r MonitorRule) bool { return r.Event == event })
}

// Reported returns the events that the backend must report.
func (m *Monitor) Reported() []string {
	return slices.DeleteFunc(slices.Clone(reportedEvents), func(event string) bool { return !m.Needs(event) })
}

// Monitors reports whether a profile that lists the backend needs it to report events.
func (p *Policy) Monitors(backend string) bool {
	for _, profile := range p.profiles {
		if slices.Contains(profile.Backends, backend) && len(profile.Monitor.Reported()) > 0 {
			return true
		}
	}
	return false
}

// LogsWrite reports whether a write to the file is logged without a rule.
func (m *Monitor) LogsWrite(file string) bool {
	if len(m.Paths) == 0 {
		return path.IsAbs(file) && !withinAny(file, []string{"/dev", "/proc", "/sys"})
	}
	return withinAny(file, m.Paths)
}

// MonitorRule acts on the events that meet all its conditions. A condition that is empty holds.
type MonitorRule struct {
	Name, Event, Action string
	// Files are globs of an exec's program or of a written file. One with no slash is for the last part.
	Files []string
	// Args are globs of an exec's arguments after the first, joined by spaces.
	Args      []string
	Addresses []Destination
	// Count makes the rule act only on so many events Within a time.
	Count  int64
	Within time.Duration
	// CPUs is the use, over Within, that a rule on [EventCPU] acts on.
	CPUs float64
}

// Matches reports whether an event of the rule's kind meets its conditions.
// files has the file as it was named, and where that led.
func (r *MonitorRule) Matches(files, args []string, to netip.AddrPort) bool {
	return (r.Files == nil || slices.ContainsFunc(files, func(f string) bool { return f != "" && (matchAny(r.Files, f) || matchAny(r.Files, path.Base(f))) })) &&
		(r.Args == nil || matchAny(r.Args, strings.Join(args[min(1, len(args)):], " "))) &&
		(r.Addresses == nil || slices.ContainsFunc(r.Addresses, func(d Destination) bool {
			return d.Prefix.Contains(to.Addr()) && (d.Port == 0 || d.Port == to.Port())
		}))
}

// undeniable says why no backend can stop what the rule matches before it happens.
func (r *MonitorRule) undeniable() string {
	switch {
	case r.Action != ActionDeny:
		return ""
	case r.Event == EventConnect || r.Event == EventEgress:
		return "use network.allow, or the action kill"
	case r.Event == EventWrite:
		return "make the root or the mount read-only, or use the action kill"
	case r.Event != EventExec || r.Files == nil || r.Args != nil || r.Count > 0 ||
		slices.ContainsFunc(r.Files, func(f string) bool { return !path.IsAbs(f) || !isLiteral(f) }):
		return "name programs by their full paths and nothing else, or use the action kill"
	}
	return ""
}

// settleMonitor follows the rules' programs to where they lead in this container.
func (a *admission) settleMonitor() {
	m := a.profile.Monitor
	m.Rules = slices.Clone(m.Rules)
	for i := range m.Rules {
		r := &m.Rules[i]
		if fix := r.undeniable(); fix != "" {
			a.unenforceableRule = fmt.Sprintf("it cannot deny what the rule '%s' matches; %s", r.Name, fix)
		}
		for _, program := range r.Files {
			if r.Event != EventExec || !path.IsAbs(program) || !isLiteral(program) {
				continue
			}
			found := a.files.resolve(program)
			if found.err == nil && found.path != program {
				r.Files = append(slices.Clone(r.Files), globEscaper.Replace(found.path))
			}
			if r.Action == ActionDeny {
				a.deny(&m, r, program, found)
			}
		}
	}
	if c := a.process.Capabilities; len(m.Hidden) > 0 && (c == nil || slices.Contains(capabilitiesBeyond(c, nil), "CAP_SYS_ADMIN")) {
		a.unenforceableRule = "it cannot deny a program to a workload with CAP_SYS_ADMIN; drop that, or use the action kill"
	}
	a.decision.Monitor = m
}

// deny has the file covered that a program leads to, and the one that it led to in an earlier run.
// The workload may have removed a symlink on the way since then.
func (a *admission) deny(m *Monitor, r *MonitorRule, program string, found resolution) {
	a.hide(m, program, found)
	if m.Denied == nil {
		m.Denied = map[string]string{}
	}
	m.Denied[program] = found.path

	before, err := a.host.DeniedBefore(program)
	if err != nil {
		a.unenforceableRule = fmt.Sprintf("it cannot deny %s, since %v; create a new container, with another name", program, err)
	}
	if before != "" && before != found.path {
		a.hide(m, program, a.files.resolve(before))
		r.Files = append(slices.Clone(r.Files), globEscaper.Replace(before))
	}
}

func (a *admission) hide(m *Monitor, program string, file resolution) {
	entry, _, _ := a.files.entry(file.path)
	if file.err != nil || file.parent != RootFS || entry.Mode&fs.ModeType != 0 {
		a.unenforceableRule = fmt.Sprintf("it cannot deny %s, which is a directory or lies in a mount; name a file of the image, or use the action kill", program)
	}
	if !slices.Contains(m.Hidden, file.path) {
		m.Hidden = append(m.Hidden, file.path)
	}
}

var globEscaper = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`)

func (a *admission) checkExecDenials() {
	if c := a.process.Capabilities; len(a.decision.Monitor.Hidden) > 0 && c != nil && slices.Contains(capabilitiesBeyond(c, nil), "CAP_SYS_ADMIN") {
		a.refuse("floor.capability", "a program cannot be denied to an exec with CAP_SYS_ADMIN; run it without --privileged")
	}
}
