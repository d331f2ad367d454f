package policy

import (
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// defaultCapabilities are the default of ctr, nerdctl, Docker and CRI.
var defaultCapabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

var otherCapabilities = []string{
	"CAP_AUDIT_CONTROL", "CAP_AUDIT_READ", "CAP_BLOCK_SUSPEND", "CAP_BPF", "CAP_CHECKPOINT_RESTORE",
	"CAP_DAC_READ_SEARCH", "CAP_IPC_LOCK", "CAP_IPC_OWNER", "CAP_LEASE", "CAP_LINUX_IMMUTABLE", "CAP_MAC_ADMIN",
	"CAP_MAC_OVERRIDE", "CAP_NET_ADMIN", "CAP_NET_BROADCAST", "CAP_PERFMON", "CAP_SYSLOG", "CAP_SYS_ADMIN",
	"CAP_SYS_BOOT", "CAP_SYS_MODULE", "CAP_SYS_NICE", "CAP_SYS_PACCT", "CAP_SYS_PTRACE", "CAP_SYS_RAWIO",
	"CAP_SYS_RESOURCE", "CAP_SYS_TIME", "CAP_SYS_TTY_CONFIG", "CAP_WAKE_ALARM",
}

func capabilitySets(c *specs.LinuxCapabilities) []*[]string {
	return []*[]string{&c.Bounding, &c.Effective, &c.Permitted, &c.Inheritable, &c.Ambient}
}

// heldCapabilities returns the capabilities that are in any set of c.
func heldCapabilities(c *specs.LinuxCapabilities) []string { return capabilitiesBeyond(c, nil) }

// heldAmong lists, for a message, those of the capabilities that the process holds. It returns "" if there is none.
func (a *admission) heldAmong(capabilities []string) string {
	if a.process.Capabilities == nil {
		return "every capability"
	}
	held := heldCapabilities(a.process.Capabilities)
	return shortList(slices.DeleteFunc(held, func(name string) bool { return !slices.Contains(capabilities, name) }))
}

// capabilitiesBeyond returns the capabilities that are in any set of c and not in allowed.
func capabilitiesBeyond(c *specs.LinuxCapabilities, allowed []string) []string {
	var extra []string
	for _, set := range capabilitySets(c) {
		for _, name := range *set {
			if !slices.Contains(allowed, name) {
				extra = append(extra, name)
			}
		}
	}
	slices.Sort(extra)
	return slices.Compact(extra)
}

func (a *admission) checkCapabilities() {
	if a.process.Capabilities == nil {
		a.refuse("capability.absent", "the spec has no process.capabilities, so it would keep them all; "+
			"add the block, which may be empty")
		return
	}
	allowed := slices.Concat(defaultCapabilities, a.profile.Capabilities)
	if extra := capabilitiesBeyond(a.process.Capabilities, allowed); len(extra) > 0 {
		fix := "drop --privileged and added capabilities"
		// The trait generated-code would drop them even if they were listed.
		if !a.floors.leastPrivilege {
			fix += ", or list them in capabilities.allow of profile " + a.profile.Name
		}
		a.refuse("capability.dangerous", "the container asks for %s; %s", shortList(extra), fix)
	}
}

func (a *admission) checkExecPrivilege() {
	container := a.Spec.Process
	if a.process.Capabilities != nil && container.Capabilities != nil {
		if extra := capabilitiesBeyond(a.process.Capabilities, heldCapabilities(container.Capabilities)); len(extra) > 0 {
			a.refuse("exec.privilege", "the exec asks for %s, which its container lacks; run it without --privileged",
				shortList(extra))
		}
	}
	for _, label := range []struct{ kind, exec, container string }{
		{"AppArmor profile", a.process.ApparmorProfile, container.ApparmorProfile},
		{"SELinux label", a.process.SelinuxLabel, container.SelinuxLabel},
	} {
		if label.exec != "" && label.container != "" && label.exec != label.container {
			a.refuse("exec.privilege", "the exec asks for the %s %s and its container has %s; use the container's",
				label.kind, label.exec, label.container)
		}
	}
}

// sysctlNamespace returns the type of namespace that confines a sysctl, or "" if the sysctl applies to the whole host.
func sysctlNamespace(key string) specs.LinuxNamespaceType {
	name := strings.ReplaceAll(key, "/", ".")
	switch {
	case strings.Contains(name, ".."):
		return "" // The runtime makes a path under /proc/sys of the key, so ".." could lead to any other sysctl.
	case strings.HasPrefix(name, "net."):
		return specs.NetworkNamespace
	case matchAny([]string{"kernel.shm*", "kernel.msg*", "kernel.sem", "fs.mqueue.*"}, name):
		return specs.IPCNamespace
	case name == "kernel.domainname" || name == "kernel.hostname":
		return specs.UTSNamespace
	}
	return ""
}

func (a *admission) checkSysctls() {
	var found []string
	for _, key := range slices.Sorted(maps.Keys(a.Spec.Linux.Sysctl)) {
		kind := sysctlNamespace(key)
		sharedWithHost := slices.ContainsFunc(a.shared, func(ns sharedNamespace) bool { return ns.Type == kind && ns.Host })
		if kind == "" || sharedWithHost {
			found = append(found, key)
		}
	}
	if len(found) > 0 {
		a.refuse("sysctl.host", "the sysctl %s would change the whole host; set it on the host instead", shortList(found))
	}
}

// checkSeccompListener refuses seccomp user notification, for which the runtime connects to a socket of the host as root.
func (a *admission) checkSeccompListener() {
	if s := a.Spec.Linux.Seccomp; s != nil && s.ListenerPath != "" {
		a.refuse("seccomp.listener", "the seccomp profile would have the runtime connect to %s on the host; "+
			"remove its listenerPath", s.ListenerPath)
	}
}
