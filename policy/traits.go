package policy

import (
	"cmp"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// floors are the least that a set of traits demands.
type floors struct {
	isolation Isolation
	egress    EgressMode
	// leastPrivilege means no new privileges, and only codeCapabilities.
	leastPrivilege bool
	// listedMounts means no host mounts but the client's own and mounts.allow.
	listedMounts bool
	// ownNetwork and ownNamespaces mean that these are not shared outside the pod.
	ownNetwork, ownNamespaces bool
}

type trait struct {
	name, requires string
	floors
}

var traits = []trait{
	{"generated-code", "a sandbox, egress allowlist, no new privileges and few capabilities",
		floors{isolation: IsolationSandbox, egress: EgressAllowlist, leastPrivilege: true}},
	{"untrusted-content", "a sandbox, and egress public in a network namespace of its own",
		floors{isolation: IsolationSandbox, egress: EgressPublic, ownNetwork: true}},
	{"tool-authority", "a sandbox, egress allowlist, and no host mounts outside mounts.allow",
		floors{isolation: IsolationSandbox, egress: EgressAllowlist, listedMounts: true}},
	{"multi-agent", "a sandbox, egress public, and no namespace shared outside its pod",
		floors{isolation: IsolationSandbox, egress: EgressPublic, ownNetwork: true, ownNamespaces: true}},
	{"broad-credentials", "a VM", floors{isolation: IsolationVM}},
	{"regulated-data", "a VM", floors{isolation: IsolationVM}},
	{"multi-tenant", "a VM", floors{isolation: IsolationVM}},
}

// codeCapabilities are enough to install packages and to drop to another user.
var codeCapabilities = []string{
	"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_SETUID", "CAP_SETGID", "CAP_NET_BIND_SERVICE",
}

func traitNames() []string { return mapped(traits, func(t trait) string { return t.name }) }

func floorsOf(names []string) floors {
	var sum floors
	for _, t := range traits {
		if slices.Contains(names, t.name) {
			sum = floors{
				isolation:      max(sum.isolation, t.isolation),
				egress:         max(sum.egress, t.egress),
				leastPrivilege: sum.leastPrivilege || t.leastPrivilege,
				listedMounts:   sum.listedMounts || t.listedMounts,
				ownNetwork:     sum.ownNetwork || t.ownNetwork,
				ownNamespaces:  sum.ownNamespaces || t.ownNamespaces,
			}
		}
	}
	return sum
}

// addUpFloors settles the container's traits and its egress mode.
func (a *admission) addUpFloors() {
	names := slices.Concat(a.profile.Traits, a.overrides.traits)
	if a.Pod != nil {
		names = append(names, a.Pod.Traits...)
	}
	for _, t := range traits {
		if slices.Contains(names, t.name) {
			a.decision.Traits = append(a.decision.Traits, t.name)
			a.decision.Floors = append(a.decision.Floors, Floor{t.name, t.requires})
		}
	}
	a.floors = floorsOf(names)
	a.settleEgress()
}

// traitWith names one of the container's traits for which has is true.
func (a *admission) traitWith(has func(floors) bool) string {
	for _, t := range traits {
		if has(t.floors) && slices.Contains(a.decision.Traits, t.name) {
			return t.name
		}
	}
	return ""
}

func (a *admission) checkFloorNamespaces() {
	for _, ns := range a.shared {
		network := ns.Type == specs.NetworkNamespace
		trait := a.traitWith(func(f floors) bool { return f.ownNamespaces || network && f.ownNetwork })
		switch {
		case trait != "":
			a.refuse("floor.namespace", "trait %s rules out sharing the %s namespace of %s; give the container its own", trait, string(ns.Type), ns.owner())
		case network && a.decision.Egress != EgressOpen:
			a.refuse("floor.namespace", "egress %s cannot be enforced in the network namespace of %s; give the container its own", a.decision.Egress, ns.owner())
		}
	}
}

func (a *admission) checkFloorMounts() {
	if !a.floors.listedMounts {
		return
	}
	for _, b := range a.binds {
		isImage := b.ownRoot && b.unlisted == ""
		if !isImage && !a.clientOwns(b) && !b.isInit() && !a.allowListed(b) {
			a.refuse("floor.mounts", "trait tool-authority rules out a host mount (%s); use a volume, or list the folder in mounts.allow of profile %s", b.subject(), a.profile.Name)
		}
	}
}

// checkPod holds a later container to what its pause container fixed.
func (a *admission) checkPod() {
	pod := a.Pod
	if pod == nil {
		return
	}
	if !a.hasPodsProfile() {
		a.refuse("pod.mismatch", "this container matches profile %s and its pod has profile %s; set the annotations that %s matches on the pod",
			a.profile.Name, pod.Profile, cmp.Or(a.decision.Rule, pod.Rule))
		return
	}
	if wish := a.overrides.backend; wish != "" && wish != pod.Backend.Name {
		a.refuse("pod.mismatch", "this container asks for %s and its pod runs on %s; set %s=%[1]s on the pod", wish, pod.Backend.Name, AnnotationBackend)
	}
	podFloors := floorsOf(pod.Traits)
	if trait := a.traitWith(func(f floors) bool {
		return f.isolation > pod.Backend.Isolation || f.egress > pod.Egress || f.ownNetwork && !podFloors.ownNetwork || f.ownNamespaces && !podFloors.ownNamespaces
	}); trait != "" {
		a.refuse("pod.mismatch", "trait %s needs more than this container's pod has; set %s=%[1]s on the pod", trait, AnnotationTraits)
	} else if a.decision.Egress > pod.Egress {
		a.refuse("pod.mismatch", "this container needs egress %s and its pod has %s; set %s=%[1]s on the pod", a.decision.Egress, pod.Egress, AnnotationEgress)
	}
	a.decision.Egress = max(a.decision.Egress, pod.Egress)
}

// hasPodsProfile reports whether the container matched the profile that its pod runs under. A pod's decision that
// comes from a [Plan] has only a copy of its profile and backend, so their settings must be equal.
func (a *admission) hasPodsProfile() bool {
	pod := a.Pod
	if a.profile == pod.profile {
		return true
	}
	return a.profile.equal(pod.profile) && a.policy.backends[pod.Backend.Name] == candidate{pod.Backend, pod.Capabilities}
}
