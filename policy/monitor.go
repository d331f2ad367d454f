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

	"github.com/opencontainers/runtime-spec/specs-go"
)

// The events that a backend can report.
const (
	EventExec    = "exec"
	EventConnect = "connect"
	EventWrite   = "write"
)

// The other events that a [MonitorRule] can match.
const (
	// EventEgress is a connection or query that the egress mode blocked.
	EventEgress = "egress"
	EventCPU    = "cpu"
)

// The actions of a [MonitorRule].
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
	// Paths are the directories in which writes are logged. None means all but /dev, /proc and /sys.
	Paths  []string
	Redact []*regexp.Regexp
	Rules  []MonitorRule
	// MaxLog is how many bytes of events one container may add to the audit log.
	MaxLog int64
	// KillOnFlood kills a sandbox instead of dropping its events.
	KillOnFlood bool
	// LogUnreadable only logs an event whose details could not be read. Otherwise a condition on them counts as met.
	LogUnreadable bool
	// Hidden are the files to mount over, so that the programs which rules deny cannot run.
	Hidden []string
	// Denied maps each program that a rule denies to the file in Hidden that it resolves to now.
	Denied map[string]string
}

// On reports whether anything is watched.
func (m *Monitor) On() bool { return len(m.Events)+len(m.Rules) > 0 }

// Needs reports whether an event is logged, or a rule looks at it.
func (m *Monitor) Needs(event string) bool {
	return slices.Contains(m.Events, event) ||
		slices.ContainsFunc(m.Rules, func(r MonitorRule) bool { return r.Event == event })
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
	// Files are globs of an exec's program or of a written file. One with no slash matches the base name.
	Files []string
	// Args are globs of an exec's arguments after the first, joined by spaces.
	Args      []string
	Addresses []Destination
	// Count makes the rule act only once that many events have matched in the period Within.
	Count  int64
	Within time.Duration
	// CPUs is the CPU usage, averaged over Within, at which a rule on [EventCPU] acts.
	CPUs float64
}

// Matches reports whether an event of the rule's kind meets its conditions.
// files has the path as the workload named it, and the path that it resolved to.
func (r *MonitorRule) Matches(files, args []string, to netip.AddrPort) bool {
	if r.Files != nil && !slices.ContainsFunc(files, r.matchesFile) {
		return false
	}
	if r.Args != nil && !matchAny(r.Args, strings.Join(args[min(1, len(args)):], " ")) {
		return false
	}
	return r.Addresses == nil || slices.ContainsFunc(r.Addresses, func(d Destination) bool {
		return d.Prefix.Contains(to.Addr()) && (d.Port == 0 || d.Port == to.Port())
	})
}

func (r *MonitorRule) matchesFile(file string) bool {
	return file != "" && (matchAny(r.Files, file) || matchAny(r.Files, path.Base(file)))
}

// fixForUnenforceableDeny says what to write instead of a deny rule whose events no backend can stop before they happen.
// It returns "" for any other rule.
func (r *MonitorRule) fixForUnenforceableDeny() string {
	switch {
	case r.Action != ActionDeny:
		return ""
	case r.Event == EventConnect || r.Event == EventEgress:
		return "replace the rule with network.allow, or use the action kill"
	case r.Event == EventWrite:
		return "replace the rule with a read-only root or mount, or use the action kill"
	case r.Event != EventExec || r.Files == nil || r.Args != nil || r.Count > 0 ||
		slices.ContainsFunc(r.Files, func(f string) bool { return !path.IsAbs(f) || !isLiteral(f) }):
		return "name programs by their full paths and nothing else, or use the action kill"
	}
	return ""
}

// resolveMonitorRules resolves the programs that the rules name in this container's files, and records the monitor in
// the decision.
func (a *admission) resolveMonitorRules() {
	m := a.profile.Monitor
	m.Rules = slices.Clone(m.Rules)
	for i := range m.Rules {
		r := &m.Rules[i]
		if fix := r.fixForUnenforceableDeny(); fix != "" {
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
	if c := a.process.Capabilities; len(m.Hidden) > 0 && (c == nil || canUnmount(c)) {
		a.unenforceableRule = "it cannot deny a program to a workload with CAP_SYS_ADMIN; drop that, or use the action kill"
	}
	a.decision.Monitor = m
}

// canUnmount reports whether a process could remove the mount that hides a denied program.
func canUnmount(c *specs.LinuxCapabilities) bool {
	return slices.Contains(heldCapabilities(c), "CAP_SYS_ADMIN")
}

// deny hides the file that a program resolves to, and the one that it resolved to in an earlier run of the container.
// The workload may have removed a symlink on the way since then.
func (a *admission) deny(m *Monitor, r *MonitorRule, program string, found resolution) {
	a.maskProgram(m, program, found)
	if m.Denied == nil {
		m.Denied = map[string]string{}
	}
	m.Denied[program] = found.path

	before, err := a.host.DeniedBefore(program)
	if err != nil {
		a.unenforceableRule = fmt.Sprintf("it cannot deny %s, since %v; create a new container, with another name",
			program, err)
	}
	if before != "" && before != found.path {
		a.maskProgram(m, program, a.files.resolve(before))
		r.Files = append(slices.Clone(r.Files), globEscaper.Replace(before))
	}
}

func (a *admission) maskProgram(m *Monitor, program string, file resolution) {
	entry, _, _ := a.files.entry(file.path)
	if file.err != nil || file.parent != RootFS || entry.Mode&fs.ModeType != 0 {
		a.unenforceableRule = fmt.Sprintf("it cannot deny %s, which is a directory or lies in a mount; "+
			"name a file of the image, or use the action kill", program)
	}
	if !slices.Contains(m.Hidden, file.path) {
		m.Hidden = append(m.Hidden, file.path)
	}
}

var globEscaper = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`)

func (a *admission) checkExecDenials() {
	if c := a.process.Capabilities; len(a.decision.Monitor.Hidden) > 0 && c != nil && canUnmount(c) {
		a.refuse("floor.capability", "a program cannot be denied to an exec with CAP_SYS_ADMIN; run it without --privileged")
	}
}
