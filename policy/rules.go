package policy

import (
	"path"
	"slices"
	"strings"
)

// The fields that a rule can match.
const (
	fieldNamespace    = "namespace"
	fieldPodNamespace = "pod_namespace"
	fieldRuntime      = "runtime"
	fieldAnnotations  = "annotations"
)

// A rule gives its profile to a workload that meets all of its conditions.
type rule struct {
	name       string
	line       int
	conditions []condition
	profile    *profile
}

// A condition holds when the field is present and matches one of the globs.
type condition struct {
	field string
	key   string // of an annotation
	globs []string
}

func (c condition) holds(r *Request) bool {
	value, present := r.Namespace, true
	switch c.field {
	case fieldPodNamespace:
		value = r.cri(criPodNamespace)
		present = value != ""
	case fieldRuntime:
		value = strings.ToLower(r.Runtime)
	case fieldAnnotations:
		value, present = r.Spec.Annotations[c.key]
	}
	return present && matchAny(c.globs, value)
}

// profileFor returns the request's profile, and the name of the rule that gave it.
func (p *Policy) profileFor(r *Request) (*profile, string) {
	for _, rule := range p.rules {
		if every(rule.conditions, func(c condition) bool { return c.holds(r) }) {
			return rule.profile, rule.name
		}
	}
	return p.defaultProfile, ""
}

// matchAny is path.Match for text that is not a path: * crosses slashes too.
func matchAny(globs []string, value string) bool {
	value = strings.ReplaceAll(value, "/", "\x00")
	return slices.ContainsFunc(globs, func(glob string) bool {
		ok, _ := path.Match(strings.ReplaceAll(glob, "/", "\x00"), value)
		return ok
	})
}

func isLiteral(glob string) bool { return !strings.ContainsAny(glob, `*?[\`) }
