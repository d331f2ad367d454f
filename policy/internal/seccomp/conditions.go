package seccomp

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// A clause matches the calls whose arguments meet all its conditions. The empty clause matches every call.
// It has at most one condition on each argument, as libseccomp requires.
type clause []specs.LinuxSeccompArg

// clausesOf reads a rule's conditions as runc does: they must all hold, unless two are on one argument,
// in which case any one is enough. See https://github.com/opencontainers/runc/issues/2735.
func clausesOf(conditions []specs.LinuxSeccompArg) []clause {
	repeats := false
	for i, c := range conditions {
		repeats = repeats || clause(conditions[:i]).indexOf(c.Index) >= 0
	}
	if !repeats {
		return []clause{conditions}
	}
	clauses := make([]clause, len(conditions))
	for i, c := range conditions {
		clauses[i] = clause{c}
	}
	return clauses
}

// indexOf returns the position of the clause's condition on an argument, or -1.
func (c clause) indexOf(argument uint) int {
	return slices.IndexFunc(c, func(own specs.LinuxSeccompArg) bool { return own.Index == argument })
}

func holds(c specs.LinuxSeccompArg, value uint64) bool {
	switch c.Op {
	case specs.OpEqualTo:
		return value == c.Value
	case specs.OpNotEqual:
		return value != c.Value
	case specs.OpLessThan:
		return value < c.Value
	case specs.OpLessEqual:
		return value <= c.Value
	case specs.OpGreaterThan:
		return value > c.Value
	case specs.OpGreaterEqual:
		return value >= c.Value
	case specs.OpMaskedEqual:
		// libseccomp applies the mask to both sides.
		return value&c.Value == c.ValueTwo&c.Value
	}
	return false
}

// excludes reports whether no call that the clause matches can meet the condition. It reports false if unsure.
func (c clause) excludes(other specs.LinuxSeccompArg) bool {
	i := c.indexOf(other.Index)
	if i < 0 {
		return false
	}
	switch own := c[i]; {
	case own.Op == specs.OpEqualTo:
		return !holds(other, own.Value)
	case other.Op == specs.OpEqualTo:
		return !holds(own, other.Value)
	case own.Op == specs.OpMaskedEqual && other.Op == specs.OpMaskedEqual:
		return (own.ValueTwo^other.ValueTwo)&own.Value&other.Value != 0
	}
	return false
}

// implies reports whether every call that the clause matches meets the condition. It reports false if unsure.
func (c clause) implies(other specs.LinuxSeccompArg) bool {
	i := c.indexOf(other.Index)
	if i < 0 {
		return false
	}
	switch own := c[i]; {
	case own.Op == specs.OpEqualTo:
		return holds(other, own.Value)
	case own.Op == specs.OpMaskedEqual && other.Op == specs.OpMaskedEqual:
		return other.Value&^own.Value == 0 && !c.excludes(other)
	default:
		return own == other
	}
}

// within reports whether every call that c matches is matched by other too.
func (c clause) within(other clause) bool {
	return !slices.ContainsFunc(other, func(condition specs.LinuxSeccompArg) bool { return !c.implies(condition) })
}

// and adds a condition that the clause does not exclude. It reports false if no one clause can say both.
func (c clause) and(other specs.LinuxSeccompArg) (clause, bool) {
	i := c.indexOf(other.Index)
	switch {
	case i < 0:
		return append(slices.Clone(c), other), true
	case c.implies(other):
		return c, true
	case other.Op == specs.OpEqualTo:
		// The single value is the narrower condition, so it replaces the clause's own.
	case other.Op == specs.OpMaskedEqual && c[i].Op == specs.OpMaskedEqual:
		other.ValueTwo = other.ValueTwo&other.Value | c[i].ValueTwo&c[i].Value
		other.Value |= c[i].Value
	default:
		return nil, false
	}
	both := slices.Clone(c)
	both[i] = other
	return both, true
}

var opposites = map[specs.LinuxSeccompOperator]specs.LinuxSeccompOperator{
	specs.OpEqualTo: specs.OpNotEqual, specs.OpNotEqual: specs.OpEqualTo,
	specs.OpLessThan: specs.OpGreaterEqual, specs.OpGreaterEqual: specs.OpLessThan,
	specs.OpGreaterThan: specs.OpLessEqual, specs.OpLessEqual: specs.OpGreaterThan,
}

// negate returns the opposite condition. It reports false for a mask of several bits, since libseccomp has no masked
// inequality.
func negate(c specs.LinuxSeccompArg) (specs.LinuxSeccompArg, bool) {
	if c.Op == specs.OpMaskedEqual {
		c.ValueTwo = ^c.ValueTwo & c.Value
		return c, c.Value != 0 && c.Value&(c.Value-1) == 0
	}
	c.Op = opposites[c.Op]
	return c, c.Op != ""
}

// intersect returns the clauses that match what both c and one of allowed do.
func intersect(c clause, allowed []clause) ([]clause, bool) {
	var common []clause
	for _, both := range allowed {
		if slices.ContainsFunc(c, both.excludes) {
			continue
		}
		for _, condition := range c {
			var ok bool
			both, ok = both.and(condition)
			if !ok {
				return nil, false
			}
		}
		common = append(common, both)
	}
	return common, true
}

// subtract returns the clauses that match what one of allowed does and denied does not.
func subtract(allowed []clause, denied clause) ([]clause, bool) {
	var rest []clause
	for _, c := range allowed {
		if slices.ContainsFunc(denied, c.excludes) {
			rest = append(rest, c)
			continue
		}
		for _, condition := range denied {
			if c.implies(condition) {
				continue
			}
			opposite, ok := negate(condition)
			if !ok {
				return nil, false
			}
			if c.excludes(opposite) {
				continue
			}
			part, ok := c.and(opposite)
			if !ok {
				return nil, false
			}
			rest = append(rest, part)
		}
	}
	return rest, true
}
