package policy

import (
	"fmt"
	"regexp"
	"slices"
)

// grantsMore names one thing that profile a allows and profile b does not.
func (p *Policy) grantsMore(a, b *profile) string {
	weakest := func(prof *profile) Isolation {
		least := IsolationVM
		for _, name := range prof.Backends {
			least = min(least, p.backends[name].Isolation)
		}
		return max(least, floorsOf(prof.Traits).isolation)
	}
	networkListsMatter := b.declaredEgress() != EgressOpen && a.declaredEgress() != EgressNone
	for _, c := range []struct {
		what string
		more bool
	}{
		{"weaker isolation", weakest(a) < weakest(b)},
		{"audit mode", a.AuditOnly && !b.AuditOnly},
		{"waived checks", !subset(a.Waive, b.Waive)},
		{"fewer traits", !subset(b.Traits, a.Traits)},
		{"more of the network", a.declaredEgress() < b.declaredEgress() || networkListsMatter && listsAllowMore(a, b)},
		{"another route to the network", networkListsMatter && proxyDiffers(a, b)},
		{"other DNS servers", networkListsMatter && !slices.Equal(a.Resolvers, b.Resolvers)},
		{"more host directories", b.limitsMounts() && (!a.limitsMounts() || !allWithin(a.Mounts, b.Mounts))},
		{"more capabilities", !subset(a.Capabilities, b.Capabilities)},
		{"more hooks or loggers", !subset(a.Hooks, b.Hooks) || !subset(a.Loggers, b.Loggers)},
		{"annotations for the backend", !subset(a.Annotations, b.Annotations)},
		{"GPUs", a.GPU && !b.GPU},
		{"a persistent rootfs", b.Ephemeral && !a.Ephemeral},
		{"less monitoring", watchesLess(&a.Monitor, &b.Monitor)},
		{"less redaction", a.Monitor.On() && !subset(patternTexts(b.Monitor.Redact), patternTexts(a.Monitor.Redact))},
		{"more of the audit log", a.Monitor.On() && b.Monitor.On() && a.Monitor.MaxLog > b.Monitor.MaxLog},
		{"higher limits", anyLimitAbove(a.Limits, b.Limits)},
	} {
		if c.more {
			return c.what
		}
	}
	return ""
}

func listsAllowMore(a, b *profile) bool {
	return !subset(a.Allow, b.Allow) ||
		!subset(a.Presets, b.Presets) ||
		!subset(a.AllowPrivate, b.AllowPrivate) ||
		!subset(b.Deny, a.Deny)
}

// proxyDiffers reports whether profile a can go round b's proxy, or has a proxy or credentials that b has not.
func proxyDiffers(a, b *profile) bool {
	return a.Proxy != b.Proxy ||
		!subset(a.NoProxy, b.NoProxy) ||
		a.ProxyAuthFile != "" && a.ProxyAuthFile != b.ProxyAuthFile
}

func anyLimitAbove(a, b Limits) bool {
	return above(a.Memory, b.Memory) ||
		above(a.CPUs, b.CPUs) ||
		above(a.Pids, b.Pids) ||
		above(a.Disk, b.Disk) ||
		above(a.Lifetime, b.Lifetime)
}

// watchesLess reports whether something that monitor b would record or stop can get past monitor a.
func watchesLess(a, b *Monitor) bool {
	fewerWrites := len(a.Paths) > 0 && (len(b.Paths) == 0 || !allWithin(b.Paths, a.Paths))
	return !subset(b.Events, a.Events) ||
		!subset(mapStrings(b.Rules, ruleTerms), mapStrings(a.Rules, ruleTerms)) ||
		slices.Contains(b.Events, EventWrite) && fewerWrites ||
		b.On() && (a.MaxLog < b.MaxLog || b.KillOnFlood && !a.KillOnFlood || a.LogUnreadable && !b.LogUnreadable)
}

func patternTexts(patterns []*regexp.Regexp) []string {
	return mapStrings(patterns, (*regexp.Regexp).String)
}

// ruleTerms returns a text that is equal for rules that differ only in name.
func ruleTerms(r MonitorRule) string {
	r.Name = ""
	return fmt.Sprint(r)
}
