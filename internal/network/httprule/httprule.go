// Package httprule decides whether a sandbox may send an HTTP request or call an MCP tool, and by which rule.
//
// It makes no system calls. The proxy asks it about each request, and `bulkhead network check` prints its verdicts.
package httprule

import (
	"fmt"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The settings that a Verdict's Rule starts with.
const (
	RuleAllow = "http.allow"
	RuleDeny  = "http.deny"
	RuleTools = "http.mcp_tools"
)

// Verdict is the answer to a question about a request.
type Verdict struct {
	Allowed bool
	// Rule is the setting that decided, followed by its entry if one matched. It is empty if no setting applies.
	Rule string
	// Reason is a clause that explains the verdict, such as "http.deny has * /acme/payroll/**".
	Reason string
}

// Rules are the HTTP rules of one server. The lists are as in policy.HTTPRule.
type Rules struct {
	allow, deny []policy.RequestPattern
	tools       []string
}

// For joins the tables that name a server. It reports whether there are any.
func For(tables []policy.HTTPRule, server egress.Target) (rules Rules, found bool) {
	for _, table := range tables {
		if egress.AnyCovers(table.Hosts, server) {
			found = true
			rules.allow = join(rules.allow, table.Allow)
			rules.deny = join(rules.deny, table.Deny)
			rules.tools = join(rules.tools, table.MCPTools)
		}
	}
	return rules, found
}

// join keeps the difference between a list that is empty and one that is not set.
func join[T policy.RequestPattern | string](first, second []T) []T {
	if first == nil {
		return second
	}
	return append(slices.Clip(first), second...)
}

// LimitsRequests reports whether methods and paths are judged.
func (r Rules) LimitsRequests() bool { return r.allow != nil || len(r.deny) > 0 }

// LimitsTools reports whether mcp_tools is set.
func (r Rules) LimitsTools() bool { return r.tools != nil }

// Request decides a request. path is percent-encoded as it is sent, and has no query.
//
// Servers differ in how they read a path. A request is denied if any reading of it is, and allowed only if all are.
func (r Rules) Request(method, path string) Verdict {
	if !r.LimitsRequests() {
		return Verdict{Allowed: true, Reason: "no rule limits its method or path"}
	}
	if err := checkPath(path); err != nil {
		return cannotJudge(r.setting(), "an ambiguous path, and this one "+err.Error())
	}

	readings := readingsOf(path)
	for _, entry := range r.deny {
		if coversMethod(entry, strings.ToUpper(method)) && slices.ContainsFunc(readings, func(p reading) bool {
			return p.resembles(entry.Path)
		}) {
			return verdictBy(RuleDeny, entry.String(), false)
		}
	}
	if r.allow == nil {
		return Verdict{Allowed: true, Reason: "no entry of " + RuleDeny + " covers it"}
	}
	return r.findAllowing(method, readings)
}

func (r Rules) findAllowing(method string, readings []reading) Verdict {
	var verdict Verdict
	for i, path := range readings {
		index := slices.IndexFunc(r.allow, func(entry policy.RequestPattern) bool {
			return coversMethod(entry, method) && path.matches(entry.Path)
		})
		switch {
		case index < 0 && i == 0:
			return Verdict{Rule: RuleAllow, Reason: "no entry of " + RuleAllow + " covers it"}
		case index < 0:
			return Verdict{Rule: RuleAllow, Reason: "a server may read its path as /" + strings.Join(path.segments, "/") +
				", which no entry of " + RuleAllow + " covers"}
		case i == 0:
			verdict = verdictBy(RuleAllow, r.allow[index].String(), true)
		}
	}
	return verdict
}

// coversMethod takes HEAD for GET, since servers answer both with the same code.
func coversMethod(entry policy.RequestPattern, method string) bool {
	return entry.Method == "*" || entry.Method == method || (entry.Method == "GET" && method == "HEAD")
}

// Tool decides a call of an MCP tool.
func (r Rules) Tool(name string) Verdict {
	if !r.LimitsTools() {
		return Verdict{Allowed: true, Reason: "no rule limits its tools"}
	}
	for _, pattern := range r.tools {
		if matchText(pattern, name) {
			return verdictBy(RuleTools, pattern, true)
		}
	}
	return Verdict{Rule: RuleTools, Reason: fmt.Sprintf("no entry of %s covers the tool %.128q", RuleTools, name)}
}

func verdictBy(setting, entry string, allowed bool) Verdict {
	return Verdict{Allowed: allowed, Rule: setting + " " + entry, Reason: setting + " has " + entry}
}

// setting names a list that these rules have, for a refusal that is not by one entry.
func (r Rules) setting() string {
	switch {
	case r.allow != nil:
		return RuleAllow
	case len(r.deny) > 0:
		return RuleDeny
	default:
		return RuleTools
	}
}
