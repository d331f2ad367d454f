package policy

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// tighten returns the spec to run. Each step copies what it changes, so the
// request's spec stays as it came.
func (a *admission) tighten() *specs.Spec {
	spec := *a.Spec
	spec.Linux = new(*spec.Linux)
	spec.Process = a.tightenProcess(*spec.Process)
	a.dropSELinuxLabel(spec.Process)
	spec.Annotations = a.filterAnnotations()
	spec.Mounts = a.resolvedMounts()
	spec.Hooks = a.isolateHooks()
	spec.Linux.Resources = a.limit(spec.Linux.Resources)
	a.limitPidsInSandbox(&spec)
	if a.decision.Capabilities.OwnSeccompFilter {
		a.dropSecurityProfiles(&spec)
	} else if a.decision.Backend.Isolation == IsolationContainer {
		a.hardenSeccomp(&spec)
		a.hardenPaths(spec.Linux)
	}
	a.omitAbsentArchitectures(spec.Linux)
	a.protectCgroups(spec.Mounts)
	a.protectMounts(spec.Mounts)
	if a.decision.Capabilities.LoopbackForHostNetwork && a.decision.HostNetwork {
		a.changed("gave it loopback alone, since a VM cannot share the host's network")
	}
	if a.profile.Ephemeral && !spec.Root.Readonly && !a.isPause() {
		a.changed("made the root ephemeral, so its writes are discarded, and a client's commit, cp and build miss them")
	}
	if hidden := a.decision.Monitor.Hidden; len(hidden) > 0 {
		a.changed("covered %s, which a rule denies", shortList(hidden))
	}
	if a.getsSandboxCA() {
		a.changed("added the sandbox's CA, and the variables that make programs trust it")
	}
	return &spec
}

// dropSecurityProfiles removes the profiles that were written for a Linux program, and not for the backend's engine.
func (a *admission) dropSecurityProfiles(spec *specs.Spec) {
	if spec.Linux.Seccomp != nil {
		spec.Linux.Seccomp = nil
		a.changed("replaced its seccomp profile with the filter of %s", a.decision.Backend.Name)
	}
	if profile := spec.Process.ApparmorProfile; profile != "" {
		spec.Process.ApparmorProfile = ""
		a.changed("replaced its AppArmor profile %s with the jail of %s", profile, a.decision.Backend.Name)
	}
}

// getsSandboxCA reports whether the shim will add the sandbox's CA to the container, once it has been admitted.
func (a *admission) getsSandboxCA() bool {
	d := a.decision
	return d.Network.Intercepts() && d.Egress != EgressNone && !a.backendWithholdsNetwork() && !a.isPause()
}

// tightenProcess applies the trait generated-code: no_new_privs, and only codeCapabilities.
func (a *admission) tightenProcess(p specs.Process) *specs.Process {
	if !a.floors.leastPrivilege {
		return &p
	}
	if !p.NoNewPrivileges {
		p.NoNewPrivileges = true
		a.changed("set no new privileges (trait generated-code)")
	}
	if p.Capabilities == nil {
		p.Capabilities = &specs.LinuxCapabilities{
			Bounding:  codeCapabilities,
			Effective: codeCapabilities,
			Permitted: codeCapabilities,
		}
		a.changed("kept only the capabilities of trait generated-code")
	}
	if extra := capabilitiesBeyond(p.Capabilities, codeCapabilities); len(extra) > 0 {
		p.Capabilities = new(*p.Capabilities)
		isExtra := func(name string) bool { return !slices.Contains(codeCapabilities, name) }
		for _, set := range capabilitySets(p.Capabilities) {
			*set = slices.DeleteFunc(slices.Clone(*set), isExtra)
		}
		a.changed("dropped %s (trait generated-code)", strings.Join(extra, ", "))
	}
	return &p
}

// dropSELinuxLabel removes a label that the backend cannot apply. runsc would refuse to start with one, and on a host with
// SELinux, CRI gives one to every container.
func (a *admission) dropSELinuxLabel(p *specs.Process) {
	if p.SelinuxLabel == "" || !a.decision.Capabilities.IgnoresSELinuxLabel {
		return
	}
	a.changed("dropped the SELinux label %s, since a process on %s is not one of the host's kernel",
		p.SelinuxLabel, a.decision.Backend.Name)
	p.SelinuxLabel = ""
}

// tightenExec copies from the container the restrictions that the exec omits, since a runtime treats some omitted fields
// as unrestricted.
func (a *admission) tightenExec() *specs.Process {
	p := *a.process
	container := a.decision.Spec.Process
	p.Capabilities = cmp.Or(p.Capabilities, container.Capabilities)
	p.ApparmorProfile = cmp.Or(p.ApparmorProfile, container.ApparmorProfile)
	p.SelinuxLabel = cmp.Or(p.SelinuxLabel, container.SelinuxLabel)
	a.dropSELinuxLabel(&p)
	if container.NoNewPrivileges && !p.NoNewPrivileges {
		p.NoNewPrivileges = true
		a.changed("set no new privileges, as the container has")
	}
	return a.tightenProcess(p)
}

func (a *admission) filterAnnotations() map[string]string {
	kept := maps.Clone(a.Spec.Annotations)
	var withheld []string
	for key := range kept {
		if !a.passesToBackend(key) {
			withheld = append(withheld, key)
			delete(kept, key)
		}
	}
	slices.Sort(withheld)
	if len(withheld) > 0 {
		a.changed("withheld the annotations %s from the backend", shortList(withheld))
	}
	return kept
}

// resolvedMounts gives the backend the destinations that were checked, so that
// it follows none of the symlinks again.
func (a *admission) resolvedMounts() []specs.Mount {
	mounts := slices.Clone(a.Spec.Mounts)
	for i := range mounts {
		if dest := a.files.destinations[i]; dest.err == nil {
			mounts[i].Destination = dest.path
		}
	}
	return mounts
}

func (a *admission) protectCgroups(mounts []specs.Mount) {
	if !a.makesCgroupsReadOnly() {
		return
	}
	isWritable := func(option string) bool { return option == "rw" || option == "rrw" }
	for i, m := range mounts {
		if isWritableCgroup(m) {
			mounts[i].Options = append(slices.DeleteFunc(slices.Clone(m.Options), isWritable), "ro")
			a.changed("made the cgroups at %s read-only, as they are without userns-remap", m.Destination)
		}
	}
}

const systemPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// isolateHooks gives an environment to each hook in the container's namespaces that has none,
// because it would inherit the one that the image sets. It also narrows that of nerdctl's hooks.
func (a *admission) isolateHooks() *specs.Hooks {
	if a.Spec.Hooks == nil {
		return nil
	}
	hooks := *a.Spec.Hooks
	var isolated []string
	for _, stage := range hookStages(&hooks) {
		list := slices.Clone(*stage.hooks)
		*stage.hooks = list
		for i, h := range list {
			switch {
			case isNerdctlHook(stagedHook{h, stage.name}) && !slices.Contains(a.profile.Hooks, h.Path):
				list[i].Env = a.nerdctlHookEnv(h.Env)
			case stage.name == stageCreateContainer && len(h.Env) == 0:
				list[i].Env = []string{"PATH=" + systemPath}
			default:
				continue
			}
			isolated = append(isolated, h.Path)
		}
	}
	if len(isolated) > 0 {
		a.changed("gave the hook %s an environment of its own", shortList(slices.Compact(isolated)))
	}
	return &hooks
}

// waives reports whether the profile waives a hardening step. Audit mode does not, because its purpose is to show what
// a workload does under enforcement.
func (a *admission) waives(step string) bool { return slices.Contains(a.profile.Waive, step) }

// recordSkipped records a waived hardening step, and the gap that it leaves.
func (a *admission) recordSkipped(step, gap string) {
	a.verdict.Waived = append(a.verdict.Waived, Violation{step, gap})
}

var (
	defaultMaskedPaths = []string{
		"/proc/acpi", "/proc/asound", "/proc/kcore", "/proc/keys", "/proc/latency_stats", "/proc/sched_debug",
		"/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/firmware", "/sys/devices/virtual/powercap",
	}
	defaultReadOnlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
)

// hardenPaths adds the default masked and read-only paths that the spec lacks.
func (a *admission) hardenPaths(linux *specs.Linux) {
	missing := func(wanted, present []string) []string {
		return slices.DeleteFunc(slices.Clone(wanted), func(p string) bool { return slices.Contains(present, p) })
	}
	mask := missing(defaultMaskedPaths, linux.MaskedPaths)
	protect := missing(defaultReadOnlyPaths, linux.ReadonlyPaths)
	if len(mask)+len(protect) == 0 {
		return
	}
	if a.waives("harden.paths") {
		a.recordSkipped("harden.paths", "the container can reach "+shortList(slices.Concat(protect, mask)))
		return
	}
	if len(mask) > 0 {
		linux.MaskedPaths = slices.Concat(linux.MaskedPaths, mask)
		a.changed("masked %s", strings.Join(mask, ", "))
	}
	if len(protect) > 0 {
		linux.ReadonlyPaths = slices.Concat(linux.ReadonlyPaths, protect)
		a.changed("made %s read-only", strings.Join(protect, ", "))
	}
}
