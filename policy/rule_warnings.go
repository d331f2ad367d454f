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
	// grants remembers grantsMore for each pair of profiles.
	grants map[[2]*profile]string
	spent  int
}

func (p *Policy) ruleWarnings(warn func(line int, format string, args ...any)) {
	review := ruleReview{policy: p, grants: map[[2]*profile]string{}}
	for i, r := range p.rules {
		problem := review.problem(i)
		if review.exhausted() {
			warn(r.line, "%s and the rules below it were not compared with the others, which are too many; merge rules with globs or lists", r.name)
			return
		}
		if problem != "" {
			warn(r.line, "%s %s", r.name, problem)
		}
	}
}

func (v *ruleReview) exhausted() bool { return v.spent > maxComparisons }

// afford charges for comparing two rules, and reports whether that is still within the bound.
func (v *ruleReview) afford(a, b rule) bool {
	v.spent += a.weight() * b.weight()
	return !v.exhausted()
}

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
	for _, p := range []*profile{a, b} {
		cost += len(p.Allow) + len(p.Hooks) + len(p.Loggers) + len(p.Annotations) + len(p.Capabilities)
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
		if !v.afford(r, earlier) {
			return ""
		}
		if !slices.ContainsFunc(earlier.conditions, func(c condition) bool { return !r.implies(c) }) {
			return fmt.Sprintf("can never match: %s on line %d matches all that it does; move it above that rule", earlier.name, earlier.line)
		}
	}
	if r.authorChooses() {
		if more := v.grantsMore(r.profile, v.policy.fallback); more != "" {
			return fmt.Sprintf("grants more than the default profile (%s) on annotations or runtime alone, "+
				"which a workload's author chooses; match namespace or pod_namespace too", more)
		}
	}
	if !slices.ContainsFunc(r.conditions, condition.isAuthorsChoice) {
		return ""
	}
	for _, later := range rules[index+1:] {
		if !v.afford(r, later) {
			return ""
		}
		if !r.optsOutOf(later) {
			continue
		}
		if more := v.grantsMore(r.profile, later.profile); more != "" {
			return fmt.Sprintf("lets a workload's author opt out of %s on line %d, and gain %s, by choosing annotations or a runtime; "+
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
