package policy

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/mod/semver"
)

// chooseBackend takes the first backend that meets every floor, works on the
// node and can serve the spec.
func (a *admission) chooseBackend() {
	named := a.wishes.backend
	if a.Pod != nil {
		named = a.Pod.Backend.Name
	}
	candidates := a.profile.backends
	if named != "" {
		candidates = []string{named}
	}
	first := a.policy.backends[candidates[0]]
	for _, name := range candidates {
		b := a.policy.backends[name]
		reason := a.wrongFormat(b, len(candidates) == 1)
		if reason != "" && name == Wasm && len(candidates) > 1 {
			continue // it was never meant for a Linux program
		}
		reason = cmp.Or(reason, a.unfit(b))
		if reason == "" && b.Isolation < first.Isolation {
			reason = fmt.Sprintf("it is weaker than %s, so it is used only when %s=%s names it", first.Name, AnnotationBackend, name)
		}
		var status BackendStatus
		if reason == "" {
			status = a.host.Backend(b)
			reason = a.unable(status)
		}
		if reason != "" {
			a.out.PassedOver = append(a.out.PassedOver, PassedOver{name, oneLine(shorten(reason))})
			continue
		}
		a.out.Backend = b
		// A pod's sandbox starts before the container that has the GPU is known.
		a.out.GPU = a.profile.gpu && (a.wantsGPU() || a.host.GPU && a.PodID() != "")
		a.checkNamespaceUsers()
		if name == Runc {
			a.checkRuncVersion(status.Version)
		}
		return
	}
	reasons := mapped(a.out.PassedOver, func(p PassedOver) string { return "(" + p.Backend + ": " + p.Reason + ")" })
	a.verdict.Violations = append(a.verdict.Violations, Violation{"backend.none",
		oneLine("no backend of profile " + a.profile.name + " can run this " + strings.Join(reasons, " "))})
}

// unfit says why the backend could not run the container on any node.
func (a *admission) unfit(b Backend) string {
	if trait := a.traitWith(func(f floors) bool { return f.isolation > b.Isolation }); trait != "" {
		return fmt.Sprintf("trait %s needs %s isolation; use a profile that has such a backend", trait, a.floors.isolation)
	}
	if a.profile.limits.Disk > 0 && b.Name != Firecracker && (b.Name != GVisor || !a.profile.ephemeral) {
		return "it cannot enforce limits.disk; use gvisor with an ephemeral rootfs, or remove the limit"
	}
	if a.unmonitorable != "" {
		return a.unmonitorable
	}
	if held := a.outranksEgress(b); held != "" {
		return fmt.Sprintf("it cannot enforce egress %s against %s; drop that, or use gvisor or firecracker", a.out.Egress, held)
	}
	if b.Name == Runc || b.Shim != "" {
		return ""
	}
	if b.Name != GVisor && a.wantsGPU() {
		return "it has no GPU; use gvisor"
	}
	for _, ns := range a.shared {
		if !ns.Host {
			return fmt.Sprintf("it cannot share the %s namespace of %s; put both in one pod, or use a profile with runc", ns.Type, ns.owner())
		}
	}
	if b.Name == Firecracker || b.Name == Wasm {
		if reason := a.needsLinuxRuntime(); reason != "" {
			return reason
		}
	}
	for _, p := range a.Spec.Linux.ReadonlyPaths {
		// Its /proc and /sys are its own, and lead to nothing on the node.
		if b.Name == GVisor && !withinAny(path.Clean(p), []string{"/proc", "/sys"}) {
			return "it does not apply the read-only path " + p + "; mount that path read-only, or use firecracker"
		}
	}
	const hostSockets = "dev.gvisor.flag.host-uds"
	if b.Name == GVisor && a.passesToBackend(hostSockets) && a.Spec.Annotations[hostSockets] != "" {
		return ""
	}
	for _, bind := range a.binds {
		// A protected socket is refused already, with a better fix.
		if bind.Type == fs.ModeSocket && !bind.refused && !a.isGPUFile(bind) {
			return "it cannot pass in the socket " + bind.Path + "; connect over TCP, or use a profile with runc"
		}
	}
	return ""
}

// needsLinuxRuntime names what in the spec can reach neither a microVM nor a module.
func (a *admission) needsLinuxRuntime() string {
	for _, d := range a.Spec.Linux.Devices {
		if d.Type != "p" && !standardDevice(d.Type, d.Major, d.Minor) && a.out.Admitted() {
			return "it cannot pass in the device " + d.Path + "; use a profile with runc"
		}
	}
	for _, b := range a.binds {
		if b.Type&(fs.ModeNamedPipe|fs.ModeDevice) != 0 && !b.refused && !a.isHabit(b) {
			return "it cannot pass in the device or FIFO " + b.Path + "; use a file, or a profile with runc"
		}
	}
	for _, h := range a.hooks() {
		if h.stage == "createContainer" || h.stage == "startContainer" {
			return "it cannot run the " + h.stage + " hook " + h.Path + " inside its sandbox; remove the hook"
		}
	}
	if len(a.Spec.Linux.UIDMappings) > 0 || slices.ContainsFunc(a.Spec.Mounts, func(m specs.Mount) bool { return len(m.UIDMappings) > 0 }) {
		return "it does not map user IDs, which its sandbox has no need of; drop hostUsers: false or the user namespace"
	}
	return ""
}

// unable says why the backend cannot run the container on this node.
func (a *admission) unable(status BackendStatus) string {
	if status.Problem != "" {
		return status.Problem
	}
	if egress := a.out.Egress; egress != EgressOpen && !slices.Contains(status.Egress, egress) {
		modes := mapped(append([]EgressMode{EgressOpen}, status.Egress...), EgressMode.String)
		return fmt.Sprintf("it cannot enforce egress %s; it has the modes %s", egress, listed(modes))
	}
	for _, event := range a.profile.monitor.Reported() {
		if !slices.Contains(status.Events, event) {
			return "it cannot report " + event + " events; remove them from monitor.events"
		}
	}
	return ""
}

// checkRuncVersion wants the fixes for CVE-2025-31133, CVE-2025-52565 and CVE-2025-52881.
func (a *admission) checkRuncVersion(version string) {
	if version == "" && (a.Host == nil || a.Host.Backend == nil) {
		return
	}
	// Distributions add to it, as in 1.3.3-0ubuntu1 and 1.4.0~rc2+ds1.
	suffix := strings.TrimLeft(version, "0123456789.")
	v := "v" + strings.TrimSuffix(version, suffix)
	if strings.HasPrefix(strings.TrimLeft(suffix, "-~"), "rc") {
		v += "-rc"
	}
	atLeast := func(floor string) bool { return semver.Compare(v, floor) >= 0 }
	if atLeast("v1.4.0") || atLeast("v1.3.3") && semver.MajorMinor(v) == "v1.3" || atLeast("v1.2.8") && semver.MajorMinor(v) == "v1.2" {
		return
	}
	a.refuse("runc.version", "runc '%s' is not known to have the fixes of 1.2.8, 1.3.3 and 1.4.0 for three escapes; upgrade it, or waive runc.version if your distribution has backported them", version)
}
