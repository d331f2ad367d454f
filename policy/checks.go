package policy

import "slices"

// createChecks are the checks on a new container, once its annotations, namespaces and mount sources have been resolved.
// Only three checks on the spec run elsewhere: checkShape before them, and two that depend on the backend, in useBackend.
var createChecks = []func(*admission){
	(*admission).checkBackendAnnotations,
	(*admission).checkPod,
	(*admission).checkRestore,
	(*admission).checkCapabilities,
	(*admission).checkDevices,
	(*admission).checkHostNamespaces,
	(*admission).checkJoinedNamespaces,
	(*admission).checkSysctls,
	(*admission).checkCgroupPath,
	(*admission).checkResources,
	(*admission).checkIntelRdt,
	(*admission).checkPriority,
	(*admission).checkOOMScore,
	(*admission).checkSeccompListener,
	(*admission).checkSeccompErrors,
	(*admission).checkUnsupported,
	(*admission).checkMaskedPaths,
	(*admission).checkMountLabel,
	(*admission).checkMountTypes,
	(*admission).checkMountOptions,
	(*admission).checkKernelMounts,
	(*admission).checkPropagation,
	(*admission).checkReadOnlyPropagation,
	(*admission).checkProtectedSources,
	(*admission).checkAllowedSources,
	(*admission).checkProc,
	(*admission).checkDev,
	(*admission).checkDestinations,
	(*admission).checkCwd,
	(*admission).checkProgram,
	(*admission).checkHooks,
	(*admission).checkLogs,
	(*admission).checkFloorNamespaces,
	(*admission).checkFloorMounts,
}

// execChecks is all that is checked before an exec starts.
var execChecks = []func(*admission){
	(*admission).checkExecSupported,
	(*admission).checkExecPrivilege,
	(*admission).checkExecEgress,
	(*admission).checkExecReadOnly,
	(*admission).checkExecDenials,
	(*admission).checkPriority,
	(*admission).checkOOMScore,
	(*admission).checkCwd,
	(*admission).checkProgram,
	(*admission).checkLogs,
}

// Check describes one reason for which bulkhead refuses.
type Check struct {
	// ID never changes. Refusals carry it, and a profile's waive lists it.
	ID string `json:"id"`
	// Waivable is whether waive and audit mode apply.
	Waivable bool   `json:"waivable"`
	Refuses  string `json:"refuses"`
}

// Checks returns every check.
func Checks() []Check { return slices.Clone(catalogue) }

var catalogue = []Check{
	{"capability.dangerous", true, "a capability, in any set, beyond the clients' default 14 and `capabilities.allow`"},
	{"capability.absent", true, "a spec with no capabilities block, for which runc keeps every capability"},
	{"device.host", true, "a device of the host, a device for which the runtime would bind another of the host's files, " +
		"or a network interface moved in"},
	{"device.rule", true, "a device cgroup rule that opens more than the standard devices, on update too"},
	{"namespace.host-network", true, "the host's network namespace"},
	{"namespace.host-pid", true, "the host's PID namespace"},
	{"namespace.host-ipc", true, "the host's IPC namespace"},
	{"namespace.host-uts", true, "the host's UTS namespace"},
	{"namespace.host-mount", true, "the host's mount namespace"},
	{"namespace.join", true, "a namespace of a process that bulkhead did not start, or of a sandbox under other terms"},
	{"network.redirect", true, "at Start, a redirect rule in the network namespace, as a service mesh makes, " +
		"that a sandbox with its own network stack would bypass"},
	{"sysctl.host", true, "a sysctl that reaches beyond the container's own namespaces"},
	{"cgroup.path", true, "a cgroup path that is the root, climbs out of its parent, " +
		"is a slice or a client's parent cgroup, lies in another container's, or already holds processes or other cgroups"},
	{"cgroup.setting", true,
		"a cgroup v2 file that is not a limit on the container alone, or a network class or priority, on update too"},
	{"resource.priority", true, "realtime scheduling, or a raised CPU or I/O priority, on exec and update too"},
	{"resource.oom", true, "an OOM score adjustment of -1000, on exec too"},
	{"resource.rdt", true, "Intel RDT settings other than the name of a class"},
	{"seccomp.listener", true, "a seccomp listener, which is a socket of the host"},
	{"seccomp.errno", true, "a seccomp profile that makes a denied call seem to succeed"},
	{"spec.unsupported", true, "another platform's block, a `vm` block, or personality flags"},
	{"mount.type", true, "a filesystem other than bind, tmpfs, proc, sysfs, devpts, mqueue and cgroup"},
	{"mount.option", true,
		"an option of procfs, sysfs, mqueue or a cgroup filesystem that could reach beyond the container"},
	{"mount.sys-writable", true, "a writable `/sys`, or sysfs in another place"},
	{"mount.cgroup-writable", true, "a writable cgroup filesystem"},
	{"mount.propagation", true, "shared propagation, on a mount or the root"},
	{"mount.protected", true, "a source, or a layer of an overlay source, that is, lies under or contains a protected path"},
	{"mount.allow", true, "a source outside the profile's `mounts.allow`"},
	{"mount.readonly", false, "a host mount in which the profile's `mounts.readonly` cannot be enforced"},
	{"rootfs.protected", true, "a `root.path` that is, lies under or contains a protected path"},
	{"mount.proc", true, "a `/proc` that is a symlink or lies in a volume, a second procfs, or a mount inside it"},
	{"mount.dev", true,
		"a `/dev` that is a symlink or not a private tmpfs, or a mount over `/dev/null`, `/dev/console` or `/dev/pts`"},
	{"mount.destination", true, "a destination that is `/`, or that a symlink in a volume leads out of that volume"},
	{"process.cwd", true, "a working directory that reaches a process's links in `/proc`, on exec too"},
	{"process.program", true, "a program or `#!` interpreter that reaches them, on exec too"},
	{"hook.program", true, "a hook that is neither a client's own nor in `hooks.allow`, " +
		"or nerdctl's hook aimed at a path that could not be mounted writable"},
	{"hook.environment", true, "`LD_PRELOAD` or `LD_AUDIT` where a hook would get it, or a `NERDCTL_TOML` outside `/etc`"},
	{"log.uri", true, "a logger that is neither nerdctl's nor in `loggers.allow`, a FIFO in a protected path, " +
		"or a log file that could not be mounted writable"},
	{"annotation.backend", true, "an annotation that would configure a backend, unless `annotations.allow` lists it"},
	{"exec.privilege", true, "an exec with capabilities that its container lacks, or another AppArmor or SELinux label"},
	{"exec.wasm", false, "an exec in a container on wasm or component"},
	{"limits.ceiling", true, "an update that raises a limit above the profile's"},
	{"runc.version", true, "a runc older than 1.2.8, 1.3.3 or 1.4.0"},
	{"harden.seccomp", true, "a seccomp profile that cannot be narrowed to the default one on runc; " +
		"waiving it leaves the spec's profile, or lack of one, as it is"},
	{"harden.architectures", true,
		"nothing: waiving it keeps in the seccomp profile the architectures that the kernel cannot run"},
	{"harden.paths", true, "nothing: waiving it keeps masked and read-only paths from being added on runc"},
	{"annotation.unknown", false, "an `io.bulkhead.*` key that does not exist"},
	{"annotation.value", false,
		"an unknown value, a backend outside the profile, or an egress mode looser than the profile's"},
	{"floor.namespace", false,
		"a shared namespace that a trait, the egress mode, `network.deny`, `network.proxy`, `secrets` or `http` rules out"},
	{"floor.capability", false,
		"an exec with a capability that could undo the egress rules, `mounts.readonly` or a monitor's `deny` rule"},
	{"floor.mounts", false, "a host mount, a `root.path` or a log file that `tool-authority` rules out"},
	{"pod.mismatch", false, "a container that needs another profile, another backend or a higher floor than its pod has"},
	{"pod.missing", false, "a container whose pod is not running under this shim"},
	{"backend.none", false, "a workload that no backend of the profile can run, with each backend's reason"},
	{"image.wasm-layer", false,
		"an image's Wasm layer that is damaged, over 512 MiB, one of several, or not surely the container's"},
	{"path.unresolved", false, "a source or namespace that cannot be opened, a path with more than 40 symlinks, " +
		"or paths past the bounds on lookups"},
	{"spec.invalid", false,
		"a spec that cannot be read, has a malformed value, or lacks a process, a root or a `linux` block"},
	{"spec.limit", false,
		"a spec, exec or update past a bound on its size, such as 8 MiB, 2,048 mounts, 256 hooks or a path of 4,096 bytes"},
	{"secret.invalid", false, "a secret's value that is unreadable, malformed or cannot be kept out of the sandbox, " +
		"or an unusable `network.ca_file`"},
	{"runtime.options", false, "a runtime option that bulkhead does not honour, such as `BinaryName` or `NoPivotRoot`"},
	{"checkpoint", false, "a checkpoint or a restore that the profile or the backend does not allow, " +
		"or a restore from state that a client supplies"},
	{"checkpoint.unsupported", false, "a checkpoint or a restore of what cannot be restored whole: " +
		"a terminal, a GPU, the host's devices or network, or a pod with a user namespace or an exited container"},
	{"checkpoint.store", false, "a checkpoint whose name is invalid or taken, or for which there is no room"},
	{"checkpoint.missing", false, "a restore from a checkpoint that the containerd namespace does not have"},
	{"checkpoint.owner", false, "a restore in another Kubernetes namespace or profile than the checkpoint's"},
	{"checkpoint.build", false, "a restore on another backend, or another build of it, than the checkpoint's"},
	{"checkpoint.image", false, "a restore with another image than the checkpoint's"},
	{"checkpoint.spec", false, "a restore whose spec differs from the checkpoint's in what a restore cannot change"},
	{"checkpoint.pod", false, "a restore of a pod as a lone container, " +
		"or a container that the checkpoint lacks while its pod is being restored"},
	{"checkpoint.damaged", false, "a restore from a checkpoint whose files are unreadable or have changed"},
	{"policy.invalid", false, "every new sandbox, while the policy is missing, invalid or open to writing by others"},
	{"host.rootless", false, "every container of a rootless containerd or Docker"},
	{"audit.unwritable", false, "whatever cannot be recorded in the audit log"},
}

func waivable(id string) bool {
	return slices.ContainsFunc(catalogue, func(c Check) bool { return c.ID == id && c.Waivable })
}
