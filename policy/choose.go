package policy

import (
	"fmt"
	"slices"
	"strings"
)

// chooseBackend picks the first of the profile's backends that meets every floor, can serve the spec and works on
// this host. It records why each earlier one was passed over.
func (a *admission) chooseBackend() {
	names := a.candidateNames()
	first := a.firstChoice(names)

	unsupported := false
	var otherEngines []PassedOver
	for _, name := range names {
		c := a.policy.backends[name]
		reason := a.unsupportedProgram(c, len(names) == 1)
		if reason != "" && c.isEngine() && len(names) > 1 {
			// A profile lists an engine for its own kind of program. Reporting it for each other program would be noise.
			otherEngines = append(otherEngines, PassedOver{Backend: name, Reason: oneLine(shorten(reason))})
			continue
		}
		if reason == "" {
			reason = a.unsupportedRequest(c)
			unsupported = unsupported || reason != ""
		}
		if reason == "" && c.Isolation < first.Isolation {
			reason = fmt.Sprintf("it is weaker than %s, so it is used only when %s=%s names it",
				first.Name, AnnotationBackend, name)
		}

		// Probing the host is the expensive step, so it comes last.
		var status BackendStatus
		if reason == "" {
			status = a.host.Backend(c.Backend)
			reason = a.unsupportedOnHost(status)
		}
		if reason == "" {
			a.useBackend(c, status)
			return
		}
		a.decision.PassedOver = append(a.decision.PassedOver, PassedOver{Backend: name, Reason: oneLine(shorten(reason))})
	}

	if len(a.decision.PassedOver) == 0 {
		a.decision.PassedOver = otherEngines
	}
	// Each reason has been shortened already. refuse would shorten the list again, and cut some of them out.
	reasons := mapStrings(a.decision.PassedOver, func(p PassedOver) string { return "(" + p.Backend + ": " + p.Reason + ")" })
	message := "no backend of profile " + a.profile.Name + " can run this " + strings.Join(reasons, " ")
	// A backend that is only missing from the host is no reason to recommend another.
	if unsupported {
		message += a.otherBackendsFix(names)
	}
	a.verdict.Violations = append(a.verdict.Violations, Violation{Check: "backend.none", Message: oneLine(message)})
}

// firstChoice returns the backend that no fallback may be weaker than. An engine for scripts or components counts only
// for its own programs, or listing it first would lower the bar for all others.
func (a *admission) firstChoice(names []string) candidate {
	for _, name := range names {
		c := a.policy.backends[name]
		if !c.isEngine() || c.WasmModules || a.unsupportedProgram(c, false) == "" {
			return c
		}
	}
	return a.policy.backends[names[0]]
}

// candidateNames returns the backends to try, in order: the pod's, the one that an annotation names, or the profile's.
func (a *admission) candidateNames() []string {
	name := a.overrides.backend
	if a.Pod != nil {
		name = a.Pod.Backend.Name
	}
	if name != "" {
		return []string{name}
	}
	return a.profile.Backends
}

// useBackend records the choice, and runs the checks that depend on it.
func (a *admission) useBackend(c candidate, status BackendStatus) {
	a.absentArchitectures = status.AbsentArchitectures
	a.decision.Backend = c.Backend
	a.decision.Capabilities = c.under(a.profile).Capabilities

	// A pod's sandbox starts before the container that asks for the GPU is known.
	podMayNeedGPU := a.host.GPU && a.PodID() != ""
	a.decision.GPU = a.profile.GPU && (a.wantsGPU() || podMayNeedGPU)

	a.checkNamespaceUsers()
	if c.UsesRunc {
		a.checkRuncVersion(status.Version)
	}
}

// unsupportedOnHost says why a backend cannot run the container on this host, or returns "" if it can.
func (a *admission) unsupportedOnHost(status BackendStatus) string {
	if status.Problem != "" {
		return status.Problem
	}
	if egress := a.decision.Egress; egress != EgressOpen && !slices.Contains(status.Egress, egress) {
		modes := mapStrings(append([]EgressMode{EgressOpen}, status.Egress...), EgressMode.String)
		return fmt.Sprintf("it cannot enforce egress %s, and has only the modes %s; use one of those, or another backend",
			egress, shortList(modes))
	}
	hasGateway := slices.Contains(status.Egress, EgressPublic) || slices.Contains(status.Egress, EgressAllowlist)
	if setting := a.decision.restriction(); a.decision.Egress == EgressOpen && setting != "" && !hasGateway {
		return "it cannot enforce " + setting + ", which holds in audit mode too; remove that, or use gvisor"
	}
	for _, event := range a.profile.Monitor.Reported() {
		if !slices.Contains(status.Events, event) {
			return "it cannot report " + event + " events; remove them from monitor.events and monitor.rules"
		}
	}
	return ""
}
