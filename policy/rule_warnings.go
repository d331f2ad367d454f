package policy

import (
	"fmt"
	"slices"
	"strings"
)

// maxComparisons bounds the work of comparing each rule with every other. It is enough for 2,000 simple rules.
const maxComparisons = 20_000_000

// ruleReview looks for rules that do not do what their order suggests.
type ruleReview struct {
	policy *Policy
	// grants caches grantsMore for each pair of profiles.
	grants map[[2]*profile]string
	// spent is the work done so far, which maxComparisons bounds.
	spent int
}

func (p *Policy) ruleWarnings(warn warnFunc) {
	review := ruleReview{policy: p, grants: map[[2]*profile]string{}}
	for i, r := range p.rules {
		problem := review.problem(i)
		if review.exhausted() {
			warn(r.line, "%s and the rules below it were not compared with the others, which are too many; "+
				"merge rules with globs or lists", r.name)
			return
		}
		if problem != "" {
			warn(r.line, "%s %s", r.name, problem)
		}
	}
}

func (v *ruleReview) exhausted() bool { return v.spent > maxComparisons }

// charge counts the work of comparing two rules.
func (v *ruleReview) charge(a, b rule) { v.spent += a.weight() * b.weight() }

// weight grows with the number and the length of a rule's globs.
func (r rule) weight() int {
	const shortGlob, bytesPerUnit = 64, 4
	weight := 0
	for _, c := range r.conditions {
		weight++
		for _, glob := range c.globs {
			weight += 1 + max(0, len(glob)-shortGlob)/bytesPerUnit
		}
	}
	return weight
}

func (v *ruleReview) grantsMore(a, b *profile) string {
	pair := [2]*profile{a, b}
	more, known := v.grants[pair]
	if !known && a != b {
		v.spent += comparisonCost(a, b)
		if v.exhausted() {
			return ""
		}
		more = v.policy.grantsMore(a, b)
		v.grants[pair] = more
	}
	return more
}

// comparisonCost estimates the work of grantsMore, which compares each directory with every other.
func comparisonCost(a, b *profile) int {
	const costOfSettings = 100
	cost := costOfSettings + len(a.Mounts)*len(b.Mounts) + len(a.Monitor.Paths)*len(b.Monitor.Paths)
	cost += len(a.ReadOnly) * len(b.ReadOnly)
	for _, p := range []*profile{a, b} {
		cost += len(p.Allow) + len(p.Hooks) + len(p.Loggers) + len(p.Annotations) + len(p.Capabilities)
		cost += len(p.AllowPrivate) + len(p.Deny) + len(p.NoProxy)
		for _, secret := range p.Secrets {
			cost += costOfSettings + len(secret.Hosts)
		}
		for _, table := range p.HTTP {
			cost += costOfSettings + len(table.Hosts) + len(table.Allow) + len(table.Deny) + len(table.MCPTools)
		}
		cost += len(p.Monitor.Redact) + costOfSettings*len(p.Monitor.Rules)
	}
	return cost
}

// problem finishes a sentence about the rule at an index, if something is wrong with it.
func (v *ruleReview) problem(index int) string {
	rules := v.policy.rules
	r := rules[index]
	for _, c := range r.conditions {
		if why := c.neverHolds(r); why != "" {
			return "can never match: " + why
		}
	}
	for _, earlier := range rules[:index] {
		v.charge(r, earlier)
		if v.exhausted() {
			return ""
		}
		if every(earlier.conditions, r.implies) {
			return fmt.Sprintf("can never match: %s on line %d matches all that it does; move it above that rule",
				earlier.name, earlier.line)
		}
	}
	if r.authorChooses() {
		if more := v.grantsMore(r.profile, v.policy.defaultProfile); more != "" {
			return fmt.Sprintf("grants more than the default profile (%s) on annotations or runtime alone, "+
				"which a workload's author chooses; match namespace or pod_namespace too", more)
		}
	}
	if !slices.ContainsFunc(r.conditions, condition.isAuthorsChoice) {
		return ""
	}
	for _, later := range rules[index+1:] {
		v.charge(r, later)
		if v.exhausted() {
			return ""
		}
		if !r.optsOutOf(later) {
			continue
		}
		if more := v.grantsMore(r.profile, later.profile); more != "" {
			return fmt.Sprintf("lets a workload's author opt out of %s on line %d, and gain %s, "+
				"by choosing annotations or a runtime; "+
				"move it below that rule", later.name, later.line, more)
		}
	}
	return ""
}

// inKubernetes holds for each workload that has a pod_namespace.
var inKubernetes = condition{field: fieldNamespace, globs: []string{criNamespace}}

// anyCondition reports whether f is true of one of the rule's conditions, or of one that follows from them.
func (r rule) anyCondition(f func(condition) bool) bool {
	return slices.ContainsFunc(r.conditions, func(c condition) bool {
		return f(c) || c.field == fieldPodNamespace && f(inKubernetes)
	})
}

// implies reports whether c surely holds for each workload that the rule matches.
func (r rule) implies(c condition) bool { return r.anyCondition(c.covers) }

// optsOutOf reports whether the rule can take workloads that a later one claims by their namespace.
// A rule that itself names those namespaces, or fewer, is an exception that the operator meant.
func (r rule) optsOutOf(later rule) bool {
	wider := slices.ContainsFunc(later.conditions, func(c condition) bool { return c.isNamespace() && !r.implies(c) })
	return wider && !later.anyCondition(func(c condition) bool { return r.anyCondition(c.excludes) })
}

func (c condition) isNamespace() bool {
	return c.field == fieldNamespace || c.field == fieldPodNamespace
}

// isAuthorsChoice reports whether a workload's author decides if the condition holds.
func (c condition) isAuthorsChoice() bool {
	return c.field == fieldAnnotations || c.field == fieldRuntime && !slices.Contains(c.globs, "*")
}

// excludes reports whether the two conditions surely cannot both hold.
func (c condition) excludes(other condition) bool {
	return c.field == other.field && c.key == other.key && !slices.ContainsFunc(c.globs, func(own string) bool {
		return slices.ContainsFunc(other.globs, func(glob string) bool { return mayOverlap(own, glob) })
	})
}

// mayOverlap reports whether some value might match both globs. Two patterns are told apart by their fixed ends.
func mayOverlap(a, b string) bool {
	switch {
	case isLiteral(a):
		return matchAny([]string{b}, a)
	case isLiteral(b):
		return matchAny([]string{a}, b)
	}
	startA, endA := fixedEnds(a)
	startB, endB := fixedEnds(b)
	return (strings.HasPrefix(startA, startB) || strings.HasPrefix(startB, startA)) &&
		(strings.HasSuffix(endA, endB) || strings.HasSuffix(endB, endA))
}

func fixedEnds(glob string) (start, end string) {
	const special = `*?[]\`
	return glob[:strings.IndexAny(glob, special)], glob[strings.LastIndexAny(glob, special)+1:]
}

// neverHolds says why no workload can meet the condition, which is one of r's. It returns "" if one might.
func (c condition) neverHolds(r rule) string {
	isNoName := func(glob string) bool { return glob == "" || strings.ContainsAny(glob, ", ") }
	isPartialRuntime := func(glob string) bool { return isLiteral(glob) && !strings.HasPrefix(glob, "io.containerd.") }
	isPodNamespace := func(other condition) bool { return other.field == fieldPodNamespace }
	switch {
	case len(c.globs) == 0:
		return c.field + " is an empty list; list a value"
	case c.field == fieldAnnotations:
		if strings.HasPrefix(c.key, ownPrefix) && !slices.Contains(ownAnnotations, c.key) {
			return "a workload with the unknown annotation " + c.key + " is refused; match a key outside io.bulkhead."
		}
	case every(c.globs, isNoName):
		return "no " + c.field + " is empty or contains a comma or a space; write several as a list"
	case c.field == fieldRuntime && every(c.globs, isPartialRuntime):
		return "runtime is a whole runtime name; write one like io.containerd.bulkhead.v1"
	case c.field == fieldNamespace && !matchAny(c.globs, criNamespace) && slices.ContainsFunc(r.conditions, isPodNamespace):
		return "pods are in the containerd namespace k8s.io alone; remove namespace"
	}
	return ""
}

// covers reports whether c surely holds whenever other does.
func (c condition) covers(other condition) bool {
	return c.field == other.field && c.key == other.key && every(other.globs, c.coversGlob)
}

// coversGlob reports whether c surely matches every value that glob does.
func (c condition) coversGlob(glob string) bool {
	if isLiteral(glob) {
		return matchAny(c.globs, glob)
	}
	return slices.ContainsFunc(c.globs, func(own string) bool {
		prefix, endsInStar := strings.CutSuffix(own, "*")
		return own == glob || endsInStar && isLiteral(prefix) && strings.HasPrefix(glob, prefix)
	})
}

// authorChooses reports whether a workload's author can meet the rule at will.
func (r rule) authorChooses() bool {
	return !slices.ContainsFunc(r.conditions, func(c condition) bool {
		return c.isNamespace() && !slices.Contains(c.globs, "*")
	})
}
