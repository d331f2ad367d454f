package policy

import (
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// backendRequirements are all that a request can need from a backend, on any host. Each function says why the backend
// cannot provide it, or returns "" if it can. No waiver applies to them. The first reason is the one that is reported.
// Its fix must name no other backend: otherBackendsFix adds those that would do.
var backendRequirements = []func(*admission, candidate) string{
	(*admission).requireIsolation,
	(*admission).requireCheckpoints,
	(*admission).requireCgroupLimits,
	(*admission).requireDiskLimit,
	(*admission).requireSharedRootfs,
	(*admission).requireMonitorRules,
	(*admission).requireEgressEnforcement,
	(*admission).requireGPU,
	(*admission).requireNamespaces,
	(*admission).requireDevices,
	(*admission).requireDeviceMounts,
	(*admission).requireDeviceSettings,
	(*admission).requireHooks,
	(*admission).requireUserNamespace,
	(*admission).requireReadOnlyPaths,
	(*admission).requireMaskedPaths,
	(*admission).requireProtectedMounts,
	(*admission).requireSockets,
}

// unsupportedRequest returns the first of backendRequirements that the backend does not meet.
func (a *admission) unsupportedRequest(c candidate) string {
	for _, require := range backendRequirements {
		if reason := require(a, c); reason != "" {
			return reason
		}
	}
	return ""
}

func (a *admission) requireIsolation(c candidate) string {
	trait := a.traitWith(func(f floors) bool { return f.isolation > c.Isolation })
	if trait == "" {
		return ""
	}
	return fmt.Sprintf("trait %s needs %s isolation; use a profile that has such a backend", trait, a.floors.isolation)
}

func (a *admission) requireCgroupLimits(c candidate) string {
	inProfile := slices.ContainsFunc(ceilings, func(limit ceiling) bool { return limit.applies(a.profile.Limits) })
	limited := inProfile || setsCgroupLimit(a.Spec.Linux.Resources)
	if limited && !c.CgroupLimits {
		return "it cannot enforce a limit on memory, CPU or PIDs; remove the limit"
	}
	return ""
}

// setsCgroupLimit reports whether resources limit memory, CPU time or PIDs. Any cgroup v2 file counts as a limit.
func setsCgroupLimit(resources *specs.LinuxResources) bool {
	r := valueOr(resources, specs.LinuxResources{})
	memory := valueOr(r.Memory, specs.LinuxMemory{}).Limit
	cpu := valueOr(r.CPU, specs.LinuxCPU{}).Quota
	return valueOr(memory, 0) > 0 || valueOr(cpu, 0) > 0 || pidsLimit(resources) > 0 || len(r.Unified) > 0
}

func (a *admission) requireDiskLimit(c candidate) string {
	switch {
	case a.profile.Limits.Disk <= 0 || c.DiskLimit || c.EphemeralDiskLimit && a.profile.Ephemeral:
		return ""
	case c.EphemeralDiskLimit:
		return "it cannot enforce limits.disk on a root that is kept; " +
			"remove the limit, or set rootfs = 'ephemeral', which discards the root's writes"
	}
	return "it cannot enforce limits.disk; remove the limit"
}

func (a *admission) requireSharedRootfs(c candidate) string {
	if a.profile.SharedRootfs && !c.SharedRootfs {
		return "it cannot share a running container's rootfs with the host; set rootfs = 'persistent'"
	}
	return ""
}

func (a *admission) requireMonitorRules(candidate) string { return a.unenforceableRule }

func (a *admission) requireEgressEnforcement(c candidate) string {
	// An engine gives its workload none of those capabilities.
	held := a.egressBypassCapabilities(c.Isolation)
	if held == "" || c.isEngine() {
		return ""
	}
	return fmt.Sprintf("it cannot enforce %s against %s; drop that", a.decision.restriction(), held)
}

func (a *admission) requireGPU(c candidate) string {
	if !c.GPU && a.wantsGPU() {
		return "it has no GPU; remove the GPU"
	}
	return ""
}

func (a *admission) requireNamespaces(c candidate) string {
	for _, ns := range a.shared {
		if ns.Host && !c.HostNamespaces {
			return fmt.Sprintf("it cannot share the host's %s namespace; give the container its own", ns.Type)
		}
		if !ns.Host && !c.SharedNamespaces {
			return fmt.Sprintf("it cannot share the %s namespace of %s; give the container its own, or put both in one pod",
				ns.Type, ns.owner())
		}
	}
	return ""
}

// requireDevices covers linux.devices. It adds no reason to a request that is refused already, since device.host
// gives a better fix.
func (a *admission) requireDevices(c candidate) string {
	if c.HostDevices || !a.verdict.Admitted() {
		return ""
	}
	for _, d := range a.Spec.Linux.Devices {
		if isHostDevice(d) && (!c.GPU || !a.isGPU(d)) {
			return "it cannot pass in the device " + d.Path + "; remove the device"
		}
	}
	return ""
}

// requireDeviceMounts covers the devices and FIFOs that are bind-mounted.
func (a *admission) requireDeviceMounts(c candidate) string {
	if c.HostDevices {
		return ""
	}
	for _, b := range a.binds {
		if b.Type&(fs.ModeNamedPipe|fs.ModeDevice) != 0 && !a.leftToMountCheck(b, c) && !a.isSafeMount(b) {
			return "it cannot pass in the device or FIFO " + b.Path + "; use a file"
		}
	}
	return ""
}

// leftToMountCheck reports whether a special file needs no reason of the backend's, because it is a protected path.
// mount.protected has then refused it with a better fix, or was waived for a backend on which the file is harmless.
func (a *admission) leftToMountCheck(b bind, c candidate) bool {
	return b.protected && (c.InertSpecialFiles || !a.verdict.Admitted())
}

// requireDeviceSettings covers the other ways to a device of the host: a device cgroup rule, with which a container
// can open a device node that it creates, a device for which the runtime would bind a host file, and linux.netDevices.
func (a *admission) requireDeviceSettings(c candidate) string {
	if c.HostDevices || c.IgnoresHostKernelSettings || !a.verdict.Admitted() {
		return ""
	}
	linux := a.Spec.Linux
	if opened := a.devicesOpenedBy(valueOr(linux.Resources, specs.LinuxResources{}).Devices); len(opened) > 0 {
		return "it cannot apply a device rule that opens " + shortList(opened) + "; remove the rule"
	}
	if i := slices.IndexFunc(linux.Devices, a.bindsAnotherFile); i >= 0 {
		return "it cannot pass in the device " + linux.Devices[i].Path + "; remove the device"
	}
	if names := slices.Sorted(maps.Keys(linux.NetDevices)); len(names) > 0 {
		return "it cannot pass in the network interface " + shortList(names) + "; attach it to a network instead"
	}
	return ""
}

func (a *admission) requireHooks(c candidate) string {
	for _, h := range a.hooks() {
		inContainer := h.stage == stageCreateContainer || h.stage == stageStartContainer
		if inContainer && !c.ContainerHooks || h.stage == stageStartContainer && c.SkipsStartHook {
			return "it cannot run the " + h.stage + " hook " + h.Path + " inside its sandbox; remove the hook"
		}
		if !inContainer && !c.RuntimeHooks {
			return "it cannot run the " + h.stage + " hook " + h.Path + "; remove the hook"
		}
	}
	return ""
}

func (a *admission) requireUserNamespace(c candidate) string {
	if c.UserNamespaces {
		return ""
	}
	if mapsUserIDs(a.Spec) || !c.IgnoresHostKernelSettings && impliesIDMapping(a.Spec) {
		return "it does not map user IDs, which its sandbox has no need of; " +
			"drop hostUsers: false, or the user namespace and any idmapped mount, or give Docker --userns=host"
	}
	return ""
}

// mapsUserIDs reports whether the container or one of its mounts has UID mappings.
func mapsUserIDs(spec *specs.Spec) bool {
	return len(spec.Linux.UIDMappings) > 0 ||
		slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return len(m.UIDMappings) > 0 })
}

// impliesIDMapping reports whether the spec asks for a user namespace or an idmapped mount in some other way.
func impliesIDMapping(spec *specs.Spec) bool {
	isIDMapped := func(m specs.Mount) bool {
		return len(m.GIDMappings) > 0 || slices.Contains(m.Options, "idmap") || slices.Contains(m.Options, "ridmap")
	}
	return hasUserNamespace(spec) || len(spec.Linux.GIDMappings) > 0 || slices.ContainsFunc(spec.Mounts, isIDMapped)
}

func hasUserNamespace(spec *specs.Spec) bool {
	isUser := func(ns specs.LinuxNamespace) bool { return ns.Type == specs.UserNamespace }
	return slices.ContainsFunc(spec.Linux.Namespaces, isUser)
}

func (a *admission) requireReadOnlyPaths(c candidate) string {
	if c.ReadOnlyPaths {
		return ""
	}
	paths := a.Spec.Linux.ReadonlyPaths
	onHostKernel := c.Isolation == IsolationContainer
	if onHostKernel && !a.waives("harden.paths") {
		paths = slices.Concat(paths, defaultReadOnlyPaths) // hardenPaths would add these.
	}
	for _, p := range paths {
		if onHostKernel || !isKernelPath(p) && !c.ReadOnlyPathsAsMounts {
			return "it does not apply the read-only path " + p + "; remove it, or replace it with a read-only mount"
		}
	}
	return ""
}

func (a *admission) requireMaskedPaths(c candidate) string {
	if !c.SkipsMaskedPaths {
		return ""
	}
	for _, p := range a.Spec.Linux.MaskedPaths {
		if !isKernelPath(p) {
			return "it does not apply the masked path " + p + "; mount an empty tmpfs or /dev/null there instead"
		}
	}
	return ""
}

// passesSockets reports whether the container could connect to a socket of the host on a backend.
func (a *admission) passesSockets(c Capabilities) bool {
	key := c.HostSocketsAnnotation
	return c.HostSockets || key != "" && a.passesToBackend(key) && a.Spec.Annotations[key] != ""
}

func (a *admission) requireSockets(c candidate) string {
	if a.passesSockets(c.Capabilities) {
		return ""
	}
	for _, b := range a.binds {
		if b.Type == fs.ModeSocket && !a.leftToMountCheck(b, c) && !a.isGPUFile(b) {
			return "it cannot pass in the socket " + b.Path + "; connect over TCP"
		}
	}
	return ""
}

// checkExecSupported refuses an exec on a backend that cannot start one. Neither check can be waived.
func (a *admission) checkExecSupported() {
	program := a.process.Args[0]
	switch capabilities := a.decision.Capabilities; {
	case capabilities.Exec:
	case capabilities.isEngine() && !capabilities.Scripts:
		a.refuse("exec.wasm", "%s cannot be started beside a %s, which is its container's only process; "+
			"run it as a container of its own", program, formatServedBy(capabilities).noun)
	default:
		a.refuse("backend.none", "backend %s cannot start %s in a running container; run it as a container of its own",
			a.decision.Backend.Name, program)
	}
}

// checkUpdateSupported is requireCgroupLimits and requireDeviceSettings for an update, whose backend has been chosen.
func (a *admission) checkUpdateSupported(resources *specs.LinuxResources) {
	capabilities := a.decision.Capabilities
	if setsCgroupLimit(resources) && !capabilities.CgroupLimits {
		a.refuse("backend.none", "backend %s cannot enforce a limit on memory, CPU or PIDs; remove the limit",
			a.decision.Backend.Name)
	}
	if capabilities.HostDevices || capabilities.IgnoresHostKernelSettings || !a.verdict.Admitted() {
		return
	}
	if opened := a.devicesOpenedBy(resources.Devices); len(opened) > 0 {
		a.refuse("backend.none", "backend %s cannot apply a device rule that opens %s; remove the rule",
			a.decision.Backend.Name, shortList(opened))
	}
}
