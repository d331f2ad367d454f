package policy

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Warnings returns what is valid in the policy but probably not meant, in line order.
func (p *Policy) Warnings() []Problem {
	var found []Problem
	warn := func(line int, format string, args ...any) {
		found = append(found, Problem{line, safeLine(format, args...)})
	}
	p.ruleWarnings(warn)
	used := p.Backends()
	for _, prof := range p.profiles {
		if _, ok := used[prof.Name]; !ok && prof.line > 0 {
			warn(prof.line, "no rule uses profile %s and it is not the default; add a rule, or set default_profile", prof.Name)
		}
		floors := floorsOf(prof.Traits)
		if !slices.ContainsFunc(prof.Backends, func(b string) bool { return p.backends[b].Isolation >= floors.isolation }) {
			warn(prof.line, "no backend of profile %s gives the %s isolation that its traits need; add one that does", prof.Name, floors.isolation)
		}
		for _, r := range prof.Monitor.Rules {
			if fix := r.undeniable(); fix != "" {
				warn(prof.line, "no backend can deny what the rule '%s' matches, so profile %s runs nothing; %s", r.Name, prof.Name, fix)
			}
		}
		if egress := max(prof.Egress, floors.egress); len(prof.Allow) > 0 && (egress == EgressOpen || egress == EgressNone) {
			warn(prof.line, "network.allow has no effect in profile %s, where egress is %s; set network.egress to allowlist", prof.Name, egress)
		}
		for _, dir := range prof.Mounts {
			for _, g := range builtinGuards {
				if within(dir, g.path) && !g.opens(dir) {
					warn(prof.line, "mounts.allow lists %s, which is %s and stays closed; keep the files elsewhere", dir, g.what)
					break
				}
			}
		}
	}
	slices.SortStableFunc(found, func(a, b Problem) int { return a.Line - b.Line })
	return found
}

func (c condition) neverHolds(r rule) string {
	all := func(f func(string) bool) bool {
		return !slices.ContainsFunc(c.globs, func(g string) bool { return !f(g) })
	}
	switch {
	case len(c.globs) == 0:
		return c.field + " is an empty list; list a value"
	case c.field == fieldAnnotations:
		if strings.HasPrefix(c.key, ownPrefix) && !slices.Contains(ownAnnotations, c.key) {
			return "a workload with the unknown annotation " + c.key + " is refused; match a key outside io.bulkhead."
		}
	case all(func(g string) bool { return g == "" || strings.ContainsAny(g, ", ") }):
		return "no " + c.field + " is empty or holds a comma or a space; write several as a list"
	case c.field == fieldRuntime && all(func(g string) bool { return isLiteral(g) && !strings.HasPrefix(g, "io.containerd.") }):
		return "runtime is a whole runtime name; write one like io.containerd.bulkhead.v1"
	case c.field == fieldNamespace && !matchAny(c.globs, criNamespace) &&
		slices.ContainsFunc(r.conditions, func(o condition) bool { return o.field == fieldPodNamespace }):
		return "pods are in the containerd namespace k8s.io alone; remove namespace"
	}
	return ""
}

// covers reports whether c surely holds whenever other does.
func (c condition) covers(other condition) bool {
	return c.field == other.field && c.key == other.key && !slices.ContainsFunc(other.globs, func(g string) bool {
		if isLiteral(g) {
			return !matchAny(c.globs, g)
		}
		return !slices.ContainsFunc(c.globs, func(own string) bool {
			prefix, open := strings.CutSuffix(own, "*")
			return own == g || open && isLiteral(prefix) && strings.HasPrefix(g, prefix)
		})
	})
}

// authorChooses reports whether a workload's author can meet the rule at will.
func (r rule) authorChooses() bool {
	return !slices.ContainsFunc(r.conditions, func(c condition) bool {
		return (c.field == fieldNamespace || c.field == fieldPodNamespace) && !slices.Contains(c.globs, "*")
	})
}

// grantsMore names one thing that profile a allows and profile b does not.
func (p *Policy) grantsMore(a, b *profile) string {
	weakest := func(prof *profile) Isolation {
		least := IsolationVM
		for _, name := range prof.Backends {
			least = min(least, p.backends[name].Isolation)
		}
		return max(least, floorsOf(prof.Traits).isolation)
	}
	egress := func(prof *profile) EgressMode { return max(prof.Egress, floorsOf(prof.Traits).egress) }
	for _, c := range []struct {
		what string
		more bool
	}{
		{"weaker isolation", weakest(a) < weakest(b)},
		{"audit mode", a.AuditOnly && !b.AuditOnly},
		{"waived checks", !subset(a.Waive, b.Waive)},
		{"fewer traits", !subset(b.Traits, a.Traits)},
		{"more of the network", egress(a) < egress(b) || egress(b) != EgressOpen && egress(a) != EgressNone && !subset(a.Allow, b.Allow)},
		{"other DNS servers", egress(b) != EgressOpen && egress(a) != EgressNone && !slices.Equal(a.Resolvers, b.Resolvers)},
		{"more host folders", b.limitsMounts() && (!a.limitsMounts() || !allWithin(a.Mounts, b.Mounts))},
		{"more capabilities", !subset(a.Capabilities, b.Capabilities)},
		{"more hooks or loggers", !subset(a.Hooks, b.Hooks) || !subset(a.Loggers, b.Loggers)},
		{"annotations for the backend", !subset(a.Annotations, b.Annotations)},
		{"GPUs", a.GPU && !b.GPU},
		{"a persistent rootfs", b.Ephemeral && !a.Ephemeral},
		{"less monitoring", watchesLess(&a.Monitor, &b.Monitor)},
		{"less redaction", a.Monitor.On() && !subset(patternTexts(b.Monitor.Redact), patternTexts(a.Monitor.Redact))},
		{"more of the audit log", a.Monitor.On() && b.Monitor.On() && a.Monitor.MaxLog > b.Monitor.MaxLog},
		{"higher limits", above(a.Limits.Memory, b.Limits.Memory) || above(a.Limits.CPUs, b.Limits.CPUs) ||
			above(a.Limits.Pids, b.Limits.Pids) || above(a.Limits.Disk, b.Limits.Disk) || above(a.Limits.Lifetime, b.Limits.Lifetime)},
	} {
		if c.more {
			return c.what
		}
	}
	return ""
}

// watchesLess reports whether something that monitor b would record or stop can get past monitor a.
func watchesLess(a, b *Monitor) bool {
	fewerWrites := len(a.Paths) > 0 && (len(b.Paths) == 0 || !allWithin(b.Paths, a.Paths))
	return !subset(b.Events, a.Events) ||
		!subset(mapped(b.Rules, ruleTerms), mapped(a.Rules, ruleTerms)) ||
		slices.Contains(b.Events, EventWrite) && fewerWrites ||
		b.On() && (a.MaxLog < b.MaxLog || b.KillOnFlood && !a.KillOnFlood || a.LogUnreadable && !b.LogUnreadable)
}

func allWithin(paths, dirs []string) bool {
	return !slices.ContainsFunc(paths, func(p string) bool { return !withinAny(p, dirs) })
}

func patternTexts(patterns []*regexp.Regexp) []string {
	return mapped(patterns, (*regexp.Regexp).String)
}

func subset[T comparable](a, b []T) bool {
	inB := make(map[T]bool, len(b))
	for _, v := range b {
		inB[v] = true
	}
	return !slices.ContainsFunc(a, func(v T) bool { return !inB[v] })
}

func ruleTerms(r MonitorRule) string {
	r.Name = ""
	return fmt.Sprint(r)
}
