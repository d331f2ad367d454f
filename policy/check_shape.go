package policy

import (
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// checkShape refuses a spec that the other checks could not read safely or quickly.
func (a *admission) checkShape() {
	s := a.Spec
	if s == nil || s.Root == nil || s.Root.Path == "" || s.Linux == nil {
		a.refuse("spec.invalid", "the spec lacks root.path or its linux block; give a whole OCI spec for Linux")
		return
	}
	a.checkSize("", reflect.ValueOf(s))
	if !a.verdict.Admitted() {
		return
	}
	a.checkTotals()
	a.checkMatchedAnnotations()
	a.checkProcessShape(s.Process)
	a.checkPathShape(s.Root.Path)
	for _, m := range s.Mounts {
		a.checkPathShape(m.Source)
		a.checkPathShape(m.Destination)
	}
	var seen []specs.LinuxNamespaceType
	for _, ns := range s.Linux.Namespaces {
		if !slices.Contains(namespaceTypes, ns.Type) || slices.Contains(seen, ns.Type) {
			a.refuse("spec.invalid", "the namespace type %s is unknown or listed twice; list each type once",
				string(ns.Type))
			return
		}
		seen = append(seen, ns.Type)
		a.checkPathShape(ns.Path)
	}
	// The pause container has the pod's ID, and no other container does.
	if pod := a.PodID(); pod != "" && a.ID != "" && a.joinsPod() == (pod == a.ID) {
		a.refuse("spec.invalid", "%s does not agree with %s %s; leave these annotations to CRI",
			criContainerType, criPodID, pod)
	}
}

func (a *admission) checkProcessShape(p *specs.Process) {
	switch {
	case p == nil || len(p.Args) == 0:
		a.refuse("spec.invalid", "the spec names no program; give the container a command")
	case !path.IsAbs(p.Cwd):
		a.refuse("spec.invalid", "the working directory '%s' is not absolute; start it with /", p.Cwd)
	default:
		a.checkPathShape(p.Cwd)
		a.checkPathShape(p.Args[0])
		if n := strings.Count(searchPath(p), ":"); n > maxSearchPath {
			a.refuse("spec.limit", "PATH has %d directories and the limit is %d; shorten it", n+1, maxSearchPath)
		}
	}
}

func (a *admission) checkPathShape(p string) {
	if len(p) > MaxPathLength {
		a.refuse("spec.limit", "the path %s has %d bytes and the limit is %d; shorten it",
			p[:64]+"...", len(p), MaxPathLength)
	} else if strings.ContainsRune(p, 0) {
		a.refuse("spec.invalid", "the path %s contains a NUL byte; remove it", p)
	}
}
