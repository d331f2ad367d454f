package policy

import "slices"

// This is the only file that knows a backend by its name. The rest of the package asks [Capabilities].

// The names of the built-in backends.
const (
	Runc        = "runc"
	GVisor      = "gvisor"
	Firecracker = "firecracker"
	Wasm        = "wasm"
	V8          = "v8"
	Component   = "component"
)

// Capabilities says which parts of a spec a backend can serve. It has nothing to do with Linux capabilities.
//
// The zero value serves nothing. A backend that lacks a capability that the spec needs is passed over, and neither
// a waiver nor audit mode changes that. What depends on the host, such as the egress modes, is in [BackendStatus].
type Capabilities struct {
	// LinuxPrograms means that the backend runs Linux executables.
	LinuxPrograms bool `json:"linux_programs,omitempty"`
	// WasmModules means that it runs WASI preview 1 modules. A backend that runs only those has no network.
	WasmModules bool `json:"wasm_modules,omitempty"`
	// WasmComponents means that it runs WASI 0.2 components.
	WasmComponents bool `json:"wasm_components,omitempty"`
	// Scripts means that it runs JavaScript and TypeScript files that have no #! line.
	Scripts bool `json:"scripts,omitempty"`
	// Exec means that it can start more processes in a running container.
	Exec bool `json:"exec,omitempty"`

	// HostDevices means that it passes in the host's devices, FIFOs and network interfaces, and applies the device
	// cgroup rules that open them.
	HostDevices bool `json:"host_devices,omitempty"`
	// GPU means that it passes in NVIDIA GPUs.
	GPU bool `json:"gpu,omitempty"`
	// HostSockets means that a workload can connect to a Unix socket that is bind-mounted from the host.
	HostSockets bool `json:"host_sockets,omitempty"`
	// HostSocketsAnnotation names an annotation that turns HostSockets on for one container, if the profile's
	// annotations.allow lets it through.
	HostSocketsAnnotation string `json:"host_sockets_annotation,omitempty"`

	// RuntimeHooks means that it runs the hooks that belong in the runtime's namespaces: prestart, createRuntime,
	// poststart and poststop.
	RuntimeHooks bool `json:"runtime_hooks,omitempty"`
	// ContainerHooks means that it runs the hooks that belong in the container's namespaces: createContainer and
	// startContainer.
	ContainerHooks bool `json:"container_hooks,omitempty"`

	// UserNamespaces means that it sets up user namespaces and idmapped mounts.
	UserNamespaces bool `json:"user_namespaces,omitempty"`
	// SharedNamespaces means that a container can join a namespace of a container outside its pod.
	SharedNamespaces bool `json:"shared_namespaces,omitempty"`
	// HostNamespaces means that it accepts a spec that asks for the host's network, PID, IPC, UTS or mount namespace.
	HostNamespaces bool `json:"host_namespaces,omitempty"`

	// ReadOnlyPaths means that it applies linux.readonlyPaths. A backend with [IsolationContainer] needs this even for
	// an ordinary spec, to protect the host's /proc/sys. Any other needs it only for paths outside /proc and /sys.
	ReadOnlyPaths bool `json:"read_only_paths,omitempty"`
	// ProtectsMounts means that it can serve mounts.readonly, which the shim builds from mounts on the host. The process
	// that acts on a workload's files must have each of the spec's bind mounts in its own mount namespace, with its
	// submounts and as a slave. That is so if the workload runs on the host's kernel.
	ProtectsMounts bool `json:"protects_mounts,omitempty"`
	// CgroupLimits means that it enforces the limits on memory, CPU time and PIDs in linux.resources, which is also
	// where a profile's limits are put.
	CgroupLimits bool `json:"cgroup_limits,omitempty"`
	// DiskLimit means that it enforces limits.disk.
	DiskLimit bool `json:"disk_limit,omitempty"`
	// EphemeralDiskLimit means that it enforces limits.disk if the rootfs is ephemeral.
	EphemeralDiskLimit bool `json:"ephemeral_disk_limit,omitempty"`
	// SharedRootfs means that it can serve rootfs = "shared": a running container at once sees the files that its client
	// copies into its root filesystem, and the client sees what the container has written.
	SharedRootfs bool `json:"shared_rootfs,omitempty"`
	// Snapshots means that it can boot from a snapshot, so that its table in a policy takes the key "snapshots".
	Snapshots bool `json:"snapshots,omitempty"`
	// Platforms means that its table in a policy takes the key "platform".
	Platforms bool `json:"platforms,omitempty"`
	// Checkpoints means that it can save a running sandbox, and start new ones from that. A [Decision] has it only if its
	// profile allows checkpoints too.
	Checkpoints bool `json:"checkpoints,omitempty"`

	// The remaining fields describe how a backend behaves, and a new backend rarely needs them.

	// UsesRunc means that its program is runc, to which the check runc.version applies.
	UsesRunc bool `json:"uses_runc,omitempty"`
	// CachesMounts means that it caches the mounts for which [Decision.MayCache] is true. It does so in a pod only with
	// CachesPodMounts.
	CachesMounts    bool `json:"caches_mounts,omitempty"`
	CachesPodMounts bool `json:"caches_pod_mounts,omitempty"`
	// AllowListOnly means that a workload has a network only if its profile has an allow-list. Otherwise the backend
	// keeps it from opening a socket, so it needs no gateway.
	AllowListOnly bool `json:"allow_list_only,omitempty"`
	// HostKernel means that a workload's engine is an ordinary process of the host, with the host's mounts and network
	// stack. [IsolationContainer] implies that.
	HostKernel bool `json:"host_kernel,omitempty"`
	// OwnSeccompFilter means that the backend's own filter takes the place of the spec's seccomp and AppArmor profiles.
	// The decision lists that among its changes.
	OwnSeccompFilter bool `json:"own_seccomp_filter,omitempty"`
	// SetuidOnRequest means that it ignores setuid and setgid bits unless [Decision.Setuid] is set.
	SetuidOnRequest bool `json:"setuid_on_request,omitempty"`
	// PidsRlimit means that its own kernel enforces the limit on PIDs, as the spec's RLIMIT_NPROC. An update then
	// cannot raise the limit above its first value.
	PidsRlimit bool `json:"pids_rlimit,omitempty"`
	// SkipsStartHook means that, in spite of ContainerHooks, it does not run a startContainer hook.
	SkipsStartHook bool `json:"skips_start_hook,omitempty"`
	// SkipsMaskedPaths means that it does not apply linux.maskedPaths. That matters only outside /proc and /sys.
	SkipsMaskedPaths bool `json:"skips_masked_paths,omitempty"`
	// LoopbackForHostNetwork means that a container that asks for the host's network gets only a loopback interface.
	// The decision lists that among its changes.
	LoopbackForHostNetwork bool `json:"loopback_for_host_network,omitempty"`
	// IgnoresHostKernelSettings means that these have no effect on its workloads, and so do not rule it out: device
	// cgroup rules, linux.netDevices, and a user namespace or idmapped mount that has no UID mappings.
	IgnoresHostKernelSettings bool `json:"ignores_host_kernel_settings,omitempty"`
	// IgnoresSELinuxLabel means that its workloads are not processes of the host's kernel, and so cannot have an SELinux
	// label. The label is dropped from the spec and from each exec, and the decision lists that among its changes.
	IgnoresSELinuxLabel bool `json:"ignores_selinux_label,omitempty"`
	// InertSpecialFiles means that a bind-mounted socket, device or FIFO that it cannot pass in gives the workload no
	// access to the host. One that the profile lets through by waiving mount.protected then does not rule it out.
	InertSpecialFiles bool `json:"inert_special_files,omitempty"`
	// ReadOnlyPathsAsMounts means that it gets the read-only paths outside /proc and /sys as [Decision.ExtraMounts]. That
	// stands in for ReadOnlyPaths on a backend with a kernel of its own.
	ReadOnlyPathsAsMounts bool `json:"read_only_paths_as_mounts,omitempty"`
	// ReadOnlyIsRecursive means that a read-only bind mount always covers its submounts. In a pod, the backend gets those
	// that must stay writable as [Decision.ExtraMounts].
	ReadOnlyIsRecursive bool `json:"read_only_is_recursive,omitempty"`
	// PodWideLimits means that it enforces a pod's limits on memory and CPU time, but not those of each container in it.
	// The decision lists that among its changes.
	PodWideLimits bool `json:"pod_wide_limits,omitempty"`
}

// isEngine reports whether the backend interprets or compiles its programs, and runs no Linux executable.
func (c Capabilities) isEngine() bool {
	return !c.LinuxPrograms && (c.WasmModules || c.WasmComponents || c.Scripts)
}

// modulesOnly reports whether the backend runs WASI preview 1 modules and nothing else.
func (c Capabilities) modulesOnly() bool {
	return c.WasmModules && !c.LinuxPrograms && !c.WasmComponents && !c.Scripts
}

// Declaration introduces a backend to [ParseWith] and [DefaultWith].
type Declaration struct {
	// Name is what profiles list. It must be in lower case.
	Name         string
	Isolation    Isolation
	Capabilities Capabilities
}

// builtinBackends are known to every policy, whether or not the program links them.
var builtinBackends = []Declaration{
	{
		Name:      Runc,
		Isolation: IsolationContainer,
		Capabilities: Capabilities{
			LinuxPrograms:    true,
			Exec:             true,
			HostDevices:      true,
			GPU:              true,
			HostSockets:      true,
			ProtectsMounts:   true,
			CgroupLimits:     true,
			RuntimeHooks:     true,
			ContainerHooks:   true,
			UserNamespaces:   true,
			SharedNamespaces: true,
			HostNamespaces:   true,
			ReadOnlyPaths:    true,
			SharedRootfs:     true,
			UsesRunc:         true,
		},
	},
	{
		Name:      GVisor,
		Isolation: IsolationSandbox,
		Capabilities: Capabilities{
			LinuxPrograms:         true,
			Exec:                  true,
			HostDevices:           true,
			GPU:                   true,
			HostSocketsAnnotation: "dev.gvisor.flag.host-uds",
			ProtectsMounts:        true,
			CgroupLimits:          true,
			RuntimeHooks:          true,
			ContainerHooks:        true,
			UserNamespaces:        true,
			HostNamespaces:        true,
			SkipsStartHook:        true,
			SkipsMaskedPaths:      true,
			IgnoresSELinuxLabel:   true,
			EphemeralDiskLimit:    true,
			Platforms:             true,
			Checkpoints:           true,
			CachesMounts:          true,
			CachesPodMounts:       true,
			SetuidOnRequest:       true,
			PidsRlimit:            true,
			SharedRootfs:          true,
			InertSpecialFiles:     true,
			ReadOnlyPathsAsMounts: true,
			ReadOnlyIsRecursive:   true,
			PodWideLimits:         true,
		},
	},
	{
		Name:      Firecracker,
		Isolation: IsolationVM,
		Capabilities: Capabilities{
			LinuxPrograms:             true,
			Exec:                      true,
			ProtectsMounts:            true,
			CgroupLimits:              true,
			RuntimeHooks:              true,
			HostNamespaces:            true,
			ReadOnlyPaths:             true,
			DiskLimit:                 true,
			CachesMounts:              true,
			Snapshots:                 true,
			LoopbackForHostNetwork:    true,
			IgnoresHostKernelSettings: true,
			IgnoresSELinuxLabel:       true,
			InertSpecialFiles:         true,
		},
	},
	{
		Name:      Wasm,
		Isolation: IsolationSandbox,
		Capabilities: Capabilities{
			WasmModules:               true,
			SharedRootfs:              true,
			ProtectsMounts:            true,
			CgroupLimits:              true,
			RuntimeHooks:              true,
			HostNamespaces:            true,
			ReadOnlyPaths:             true,
			IgnoresHostKernelSettings: true,
			IgnoresSELinuxLabel:       true,
			InertSpecialFiles:         true,
		},
	},
	{
		Name:      V8,
		Isolation: IsolationContainer,
		Capabilities: Capabilities{
			Scripts:                   true,
			AllowListOnly:             true,
			OwnSeccompFilter:          true,
			SharedRootfs:              true,
			ProtectsMounts:            true,
			CgroupLimits:              true,
			RuntimeHooks:              true,
			HostNamespaces:            true,
			ReadOnlyPaths:             true,
			IgnoresHostKernelSettings: true,
			IgnoresSELinuxLabel:       true,
		},
	},
	{
		Name:      Component,
		Isolation: IsolationSandbox,
		Capabilities: Capabilities{
			WasmComponents:            true,
			AllowListOnly:             true,
			HostKernel:                true,
			OwnSeccompFilter:          true,
			SharedRootfs:              true,
			ProtectsMounts:            true,
			CgroupLimits:              true,
			RuntimeHooks:              true,
			HostNamespaces:            true,
			ReadOnlyPaths:             true,
			IgnoresHostKernelSettings: true,
			IgnoresSELinuxLabel:       true,
		},
	},
}

// externalShimCapabilities are those of a backend that a policy defines with "shim". The other shim receives the
// whole spec, and refuses by itself what it cannot serve. limits.disk is no part of a spec, so it cannot enforce that.
var externalShimCapabilities = Capabilities{
	LinuxPrograms:    true,
	WasmModules:      true,
	Exec:             true,
	HostDevices:      true,
	GPU:              true,
	HostSockets:      true,
	CgroupLimits:     true,
	RuntimeHooks:     true,
	ContainerHooks:   true,
	UserNamespaces:   true,
	SharedNamespaces: true,
	HostNamespaces:   true,
	ReadOnlyPaths:    true,
}

// capabilitiesOfShim returns those of a backend that a policy defines with "shim". Only a runtime that uses the host's
// kernel is known to keep no cache or copy of a container's files.
func capabilitiesOfShim(isolation Isolation) Capabilities {
	capabilities := externalShimCapabilities
	capabilities.SharedRootfs = isolation == IsolationContainer
	capabilities.ProtectsMounts = isolation == IsolationContainer
	return capabilities
}

// defaultBackends returns the backends of a profile that lists none, in order of preference.
func defaultBackends() []string { return []string{GVisor, Firecracker, Wasm} }

// reservedNames counts the first rows of builtinBackends, whose names a policy may not give to a shim of its own. It
// cannot grow, since a released policy may have used any other name.
const reservedNames = 4

func isReservedName(name string) bool {
	return slices.ContainsFunc(builtinBackends[:reservedNames], func(d Declaration) bool { return d.Name == name })
}
