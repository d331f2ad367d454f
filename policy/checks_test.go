package policy_test

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// A pair is a set-up that one check refuses, and a near miss that it lets through.
type pair struct {
	name, check     string
	refused, admits change
	// profile has the settings that both run under.
	profile string
}

func capability(set func(*specs.LinuxCapabilities) *[]string, name string) change {
	return process(func(p *specs.Process) { *set(p.Capabilities) = append(*set(p.Capabilities), name) })
}

func bounding(c *specs.LinuxCapabilities) *[]string    { return &c.Bounding }
func ambient(c *specs.LinuxCapabilities) *[]string     { return &c.Ambient }
func inheritable(c *specs.LinuxCapabilities) *[]string { return &c.Inheritable }

func device(path, kind string, major, minor int64) change {
	return linux(func(l *specs.Linux) {
		l.Devices = append(l.Devices, specs.LinuxDevice{Path: path, Type: kind, Major: major, Minor: minor})
	})
}

func deviceRule(rule specs.LinuxDeviceCgroup) change {
	return linux(func(l *specs.Linux) { l.Resources.Devices = append(l.Resources.Devices, rule) })
}

func sysctl(key string) change {
	return linux(func(l *specs.Linux) { l.Sysctl = map[string]string{key: "1"} })
}

func hook(stage string, h specs.Hook) change {
	return func(r *policy.Request) {
		r.Spec.Hooks = map[string]*specs.Hooks{
			"prestart":        {Prestart: []specs.Hook{h}},
			"createRuntime":   {CreateRuntime: []specs.Hook{h}},
			"createContainer": {CreateContainer: []specs.Hook{h}},
			"startContainer":  {StartContainer: []specs.Hook{h}},
			"poststop":        {Poststop: []specs.Hook{h}},
		}[stage]
	}
}

func nerdctlHook(path string, env ...string) change {
	args := []string{path, "--namespace=x", "internal", "oci-hook", "createRuntime"}
	return hook("createRuntime", specs.Hook{Path: path, Args: args, Env: env})
}

func joins(ns policy.Namespace) change {
	return all(namespace(specs.PIDNamespace, "/proc/77/ns/pid"), func(r *policy.Request) {
		host(r).Namespace = func(specs.LinuxNamespace) (policy.Namespace, error) { return ns, nil }
	})
}

func manyMounts(total int) change {
	return func(r *policy.Request) {
		for len(r.Spec.Mounts) < total {
			bind("/srv/data")(r)
		}
	}
}

func symlinkChain(length int) change {
	links := map[string]string{}
	for i := range length {
		links["/l"+strings.Repeat("x", i)] = "l" + strings.Repeat("x", i+1)
	}
	return all(files(links), cwd("/l"))
}

func runcIs(version string) change { return backendIs(policy.BackendStatus{Version: version}) }

const (
	onRunc        = "backends = ['runc']"
	nerdctlLogger = "/nerdctl?_NERDCTL_INTERNAL_LOGGING=%2Fvar%2Flib%2Fnerdctl"
)

func nothing(*policy.Request) {}

func pairs(t *testing.T) []pair {
	sameTerms := withProfile(t, onRunc).Admit(request(t, "ctr-plain")).Fingerprint()
	socket := policy.Source{Location: at("/srv/app.sock"), Type: fs.ModeSocket}
	return []pair{
		{name: "sys_admin, cgroup_release_agent", check: "capability.dangerous",
			refused: capability(bounding, "CAP_SYS_ADMIN"), admits: capability(bounding, "CAP_KILL")},
		{name: "sys_module, ambient alone", check: "capability.dangerous",
			refused: capability(ambient, "CAP_SYS_MODULE"),
			admits:  capability(ambient, "CAP_NET_BIND_SERVICE")},
		{name: "dac_read_search, inheritable alone", check: "capability.dangerous",
			profile: "capabilities.allow = ['sys_ptrace']",
			refused: capability(inheritable, "CAP_DAC_READ_SEARCH"), admits: capability(bounding, "CAP_SYS_PTRACE")},
		{name: "absent block", check: "capability.absent",
			refused: process(func(p *specs.Process) { p.Capabilities = nil }),
			admits:  process(func(p *specs.Process) { p.Capabilities = &specs.LinuxCapabilities{} })},

		{name: "a disk under a harmless name", check: "device.host",
			refused: device("/dev/null", "b", 8, 0), admits: device("/dev/nothing", "c", 1, 3)},
		{name: "memory under a GPU's name", check: "device.host", profile: "gpu = true",
			refused: device("/dev/nvidia0", "c", 1, 1), admits: device("/dev/nvidia0", "c", 195, 0)},
		{name: "a GPU that the profile lacks", check: "device.host",
			refused: device("/dev/nvidia0", "c", 195, 0), admits: nothing},
		{name: "an interface", check: "device.host",
			refused: linux(func(l *specs.Linux) { l.NetDevices = map[string]specs.LinuxNetDevice{"eth0": {}} }),
			admits:  nothing},
		{name: "wildcard rule", check: "device.rule",
			refused: deviceRule(specs.LinuxDeviceCgroup{Allow: true, Type: "b", Access: "r"}),
			admits:  deviceRule(specs.LinuxDeviceCgroup{Allow: true, Type: "b", Access: "m"})},
		{name: "a standard major, any minor", check: "device.rule",
			refused: deviceRule(specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(1))}),
			admits:  deviceRule(specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: new(int64(136))})},

		{name: "CVE-2020-15257", check: "namespace.host-network",
			refused: namespace(specs.NetworkNamespace, "host"), admits: namespace(specs.NetworkNamespace, "/run/netns/cni-1")},
		{name: "pid_namespace", check: "namespace.host-pid",
			refused: namespace(specs.PIDNamespace, "/proc/1/ns/pid"), admits: namespace(specs.CgroupNamespace, "host")},
		{name: "by inode", check: "namespace.host-pid", profile: onRunc,
			refused: joins(policy.Namespace{Host: true}),
			admits:  joins(policy.Namespace{Users: []policy.NamespaceUser{{ID: "a", Fingerprint: sameTerms}}})},
		{name: "ipc", check: "namespace.host-ipc",
			refused: namespace(specs.IPCNamespace, "host"), admits: namespace(specs.IPCNamespace, "")},
		{name: "uts", check: "namespace.host-uts",
			refused: namespace(specs.UTSNamespace, "host"), admits: namespace(specs.UserNamespace, "host")},
		{name: "mount", check: "namespace.host-mount",
			refused: namespace(specs.MountNamespace, "host"), admits: namespace(specs.TimeNamespace, "host")},
		{name: "other terms", check: "namespace.join", profile: onRunc,
			refused: joins(policy.Namespace{Users: []policy.NamespaceUser{{ID: "a", Fingerprint: "other"}}}),
			admits:  joins(policy.Namespace{Users: []policy.NamespaceUser{{ID: "a", Fingerprint: sameTerms}}})},
		{name: "not a bulkhead container's", check: "namespace.join", profile: onRunc,
			refused: joins(policy.Namespace{}), admits: nothing},

		{name: "core_pattern", check: "sysctl.host", refused: sysctl("kernel.core_pattern"), admits: sysctl("kernel.shmmax")},
		{name: "climbing out of net", check: "sysctl.host",
			refused: sysctl("net/../kernel/modprobe"), admits: sysctl("net/ipv4/ip_forward")},
		{name: "net in the host's namespace", check: "sysctl.host", profile: "waive = ['namespace.host-network']",
			refused: all(namespace(specs.NetworkNamespace, "host"), sysctl("net.ipv4.ip_forward")),
			admits:  sysctl("net.ipv4.ip_forward")},
		{name: "root cgroup", check: "cgroup.path",
			refused: linux(func(l *specs.Linux) { l.CgroupsPath = "/a/.." }),
			admits:  linux(func(l *specs.Linux) { l.CgroupsPath = "system.slice:docker:a..b" })},
		{name: "listener", check: "seccomp.listener",
			refused: linux(func(l *specs.Linux) { l.Seccomp = &specs.LinuxSeccomp{ListenerPath: "/run/x.sock"} }),
			admits:  linux(func(l *specs.Linux) { l.Seccomp = &specs.LinuxSeccomp{} })},

		{name: "a disk", check: "mount.type",
			refused: mount("ext4", "/dev/sda", "/mnt"), admits: mount("tmpfs", "tmpfs", "/mnt")},
		{name: "an overlay", check: "mount.type",
			refused: mount("overlay", "overlay", "/mnt", "lowerdir=/etc"), admits: mount("none", "/srv", "/mnt", "rbind")},
		{name: "a remount", check: "mount.type",
			refused: mount("bind", "/srv", "/sys", "remount", "rw"), admits: mount("bind", "/srv", "/sys/fs/x")},
		{name: "the last word wins", check: "mount.sys-writable",
			refused: mount("sysfs", "sysfs", "/sys", "ro", "rw"), admits: mount("sysfs", "sysfs", "/sys", "rw", "ro")},
		{name: "a second sysfs", check: "mount.sys-writable", refused: mount("sysfs", "sysfs", "/mnt", "ro"), admits: nothing},
		{name: "rrw undoes ro", check: "mount.cgroup-writable",
			refused: mount("cgroup2", "", "/sys/fs/cgroup", "ro", "rrw"),
			admits:  mount("cgroup2", "", "/sys/fs/cgroup", "rro")},
		{name: "CVE-2025-52881, shared mount", check: "mount.propagation",
			refused: bind("/srv", "rshared"), admits: bind("/srv", "rslave")},
		{name: "shared root", check: "mount.propagation",
			refused: linux(func(l *specs.Linux) { l.RootfsPropagation = "shared" }),
			admits:  linux(func(l *specs.Linux) { l.RootfsPropagation = "rslave" })},
		{name: "docker_socket, typed as tmpfs", check: "mount.protected",
			refused: mount("tmpfs", "/run/docker.sock", "/mnt", "bind"), admits: mount("tmpfs", "/run/docker.sock", "/mnt")},
		{name: "hostpath_etc", check: "mount.protected", refused: bind("/srv/../etc"), admits: bind("/etcetera")},
		{name: "outside the list", check: "mount.allow", profile: "mounts.allow = ['/srv/work']",
			refused: bind("/srv/workshop"), admits: bind("/srv/work/shop")},
		{name: "a private root", check: "mount.readonly", profile: "mounts.readonly = ['.mcp.json']",
			refused: all(bind("/srv/work"), linux(func(l *specs.Linux) { l.RootfsPropagation = "rprivate" })),
			admits:  all(bind("/srv/work"), linux(func(l *specs.Linux) { l.RootfsPropagation = "rslave" }))},
		{name: "a shared mount", check: "mount.readonly", profile: "mounts.readonly = ['.mcp.json']\nmode = 'audit'",
			refused: bind("/srv/work", "rshared"), admits: bind("/srv/work", "rslave")},
		{name: "an empty list", check: "mount.allow", profile: "mounts.allow = []",
			refused: bind("/srv/work"), admits: bind("/etc/localtime", "ro")},
		{name: "the list opens nothing protected", check: "mount.protected", profile: "mounts.allow = ['/']",
			refused: bind("/etc"), admits: bind("/srv")},
		{name: "the host's root", check: "rootfs.protected",
			refused: func(r *policy.Request) { r.Spec.Root.Path = "/" },
			admits:  func(r *policy.Request) { r.Spec.Root.Path = "/srv/unpacked" }},
		{name: "another container's root", check: "rootfs.protected",
			refused: func(r *policy.Request) { r.Spec.Root.Path = "../other/rootfs" }, admits: nothing},

		{name: "CVE-2019-19921, CVE-2023-28642: /proc is a symlink", check: "mount.proc",
			refused: files(map[string]string{"/proc": "/volume/proc"}),
			admits:  files(map[string]string{"/var/run": "/run", "/procedures": "/tmp"})},
		{name: "CVE-2023-27561: /proc lies in a volume", check: "mount.proc", profile: "waive = ['mount.destination']",
			refused: func(r *policy.Request) {
				r.Spec.Mounts = append([]specs.Mount{{Type: "bind", Source: "/srv", Destination: "/"}}, r.Spec.Mounts...)
			}, admits: bind("/srv")},
		{name: "CVE-2025-52881: a mount inside /proc", check: "mount.proc",
			refused: mount("tmpfs", "", "/proc/self/attr"),
			admits:  mount("bind", "/var/lib/lxcfs/proc/meminfo", "/proc/meminfo")},
		{name: "into /proc by a symlink", check: "mount.proc",
			refused: all(files(map[string]string{"/mnt": "proc/sys"}), bind("/srv")),
			admits:  all(files(map[string]string{"/mnt": "run/sys"}), bind("/srv"))},
		{name: "a second procfs", check: "mount.proc", refused: mount("proc", "proc", "/mnt"), admits: nothing},
		{name: "CVE-2026-41579: /dev is a symlink", check: "mount.dev",
			refused: files(map[string]string{"/dev": "/tmp"}), admits: files(map[string]string{"/dev/shm": "/proc"})},
		{name: "CVE-2025-31133: /dev is a volume", check: "mount.dev",
			refused: mount("bind", "/srv", "/dev"), admits: mount("bind", "/srv", "/dev/shm")},
		{name: "CVE-2025-31133: over /dev/null", check: "mount.dev",
			refused: mount("bind", "/srv/f", "/dev/null"), admits: mount("bind", "/srv/f", "/dev/termination-log")},
		{name: "CVE-2025-52565: over /dev/pts", check: "mount.dev",
			refused: mount("tmpfs", "", "/dev/pts"), admits: mount("devpts", "", "/dev/pts")},
		{name: "no /dev", check: "mount.dev",
			refused: func(r *policy.Request) { r.Spec.Mounts = r.Spec.Mounts[:1] },
			admits:  func(r *policy.Request) { r.Spec.Mounts = r.Spec.Mounts[:2] }},
		{name: "CVE-2021-30465, CVE-2024-45310: led out of a volume", check: "mount.destination",
			refused: all(files(map[string]string{"/srv:/sub": "/etc"}), bind("/srv"), mount("tmpfs", "", "/mnt/sub")),
			admits:  all(files(map[string]string{"/srv:/sub": "..data/sub"}), bind("/srv"), mount("tmpfs", "", "/mnt/sub"))},

		{name: "CVE-2024-21626", check: "process.cwd", refused: cwd("/proc/self/fd/7/../../.."), admits: cwd("/proc/self")},
		{name: "CVE-2024-21626 by a symlink", check: "process.cwd",
			refused: all(files(map[string]string{"/app": "/dev/fd/7"}), cwd("/app")),
			admits:  all(files(map[string]string{"/app": "/dev/shm"}), cwd("/app"))},
		{name: "CVE-2024-21626 by procfs's own symlinks", check: "process.cwd",
			refused: cwd("/proc/net/../fd/7"), admits: cwd("/proc/net")},
		{name: "CVE-2024-21626 by a symlink in a volume", check: "process.cwd",
			refused: all(files(map[string]string{"/srv:/a": "/proc/thread-self/fd"}), bind("/srv"), cwd("/mnt/a")),
			admits:  all(files(map[string]string{"/mnt/a": "/proc/thread-self/fd"}), bind("/srv"), cwd("/mnt/a"))},
		{name: "CVE-2019-5736", check: "process.program",
			refused: program("/proc/self/exe"), admits: program("/opt/proc/self/exe")},
		{name: "CVE-2019-5736 by #!", check: "process.program",
			refused: all(files(map[string]string{"/bin/a": "#!/bin/b", "/bin/b": "#!/proc/1/exe"}), program("a")),
			admits:  all(files(map[string]string{"/bin/a": "#!/bin/sh"}), program("a"))},
		{name: "CVE-2024-21626 by PATH", check: "process.program",
			refused: env("PATH=/bin:/proc/self/fd/7/bin"), admits: env("PATH=/bin::relative")},

		{name: "any hook", check: "hook.program", profile: "hooks.allow = ['/opt/hook']",
			refused: hook("poststop", specs.Hook{Path: "/bin/sh"}), admits: hook("poststop", specs.Hook{Path: "/opt/hook"})},
		{name: "a client's name in a volume", check: "hook.program",
			refused: nerdctlHook("/srv/work/nerdctl"), admits: nerdctlHook("/usr/local/bin/nerdctl")},
		{name: "a client with another command", check: "hook.program",
			refused: hook("poststop", specs.Hook{Path: "/usr/bin/nerdctl",
				Args: []string{"nerdctl", "run", "--privileged", "internal", "oci-hook", "x"}}),
			admits: nothing},
		{name: "Docker's hook outside Docker", check: "hook.program",
			refused: hook("prestart", specs.Hook{Path: "/proc/9/exe", Args: []string{"libnetwork-setkey"}}), admits: nothing},
		{name: "a hook that others can change", check: "hook.program", admits: nerdctlHook("/usr/bin/nerdctl"),
			refused: all(nerdctlHook("/usr/bin/nerdctl"), func(r *policy.Request) {
				host(r).Program = func(p string) (policy.Program, error) { return policy.Program{Path: p}, nil }
			})},
		{name: "CVE-2025-23266", check: "hook.environment", profile: "gpu = true",
			refused: all(hook("createContainer", specs.Hook{Path: "/usr/bin/nvidia-ctk"}),
				env("LD_PRELOAD=/proc/self/cwd/a.so")),
			admits: all(hook("createContainer", specs.Hook{Path: "/usr/bin/nvidia-ctk"}), env("LD_LIBRARY_PATH=/cuda"))},
		{name: "a hook's own preload", check: "hook.environment",
			refused: nerdctlHook("/usr/bin/nerdctl", "LD_AUDIT=/a.so"),
			admits:  all(nerdctlHook("/usr/bin/nerdctl"), env("LD_PRELOAD=/a.so"))},
		{name: "CVE-2026-53488", check: "log.uri",
			refused: logTo("binary:///bin/sh?-c=id"), admits: logTo("binary:///usr/bin" + nerdctlLogger)},
		{name: "nerdctl with more arguments", check: "log.uri",
			refused: logTo("binary:///usr/bin" + nerdctlLogger + "&run=x"), admits: logTo("/run/containerd/fifo/1/stdout")},
		{name: "a log file that cron reads", check: "log.uri",
			refused: logTo("file:///etc/cron.d/x"), admits: logTo("file:///var/log/app.log")},
		{name: "CVE-2026-44210", check: "annotation.backend",
			refused: annotate("io.katacontainers.config.hypervisor.path", "/tmp/x"),
			admits:  annotate("example.com/io.katacontainers.x", "y")},
		{name: "gVisor's flags", check: "annotation.backend", profile: "annotations.allow = ['dev.gvisor.spec.mount.*']",
			refused: annotate("dev.gvisor.flag.host-uds", "all"), admits: annotate("dev.gvisor.spec.mount.a.share", "pod")},

		{name: "runc_overwrite, k8s_runc", check: "runc.version", profile: onRunc,
			refused: runcIs("1.2.7"), admits: runcIs("1.2.8")},
		{name: "1.3", check: "runc.version", profile: onRunc,
			refused: runcIs("1.3.2+ds1"), admits: runcIs("1.3.3-0ubuntu1~24.04.2")},
		{name: "a candidate", check: "runc.version", profile: onRunc, refused: runcIs("1.4.0~rc2"), admits: runcIs("1.10.0")},
		{name: "no version", check: "runc.version", profile: onRunc, refused: runcIs(""), admits: runcIs("1.4.0+dev")},

		{name: "a mistyped key", check: "annotation.unknown",
			refused: annotate("io.bulkhead.trait", "x"), admits: annotate("io.bulkheads-inc.team", "x")},
		{name: "a mistyped prefix", check: "annotation.unknown",
			refused: annotate("io.bulkhaed.traits", "x"), admits: annotate("example.com/backend", "x")},
		{name: "a key in capitals", check: "annotation.unknown",
			refused: annotate("IO.Bulkhead.Egress", "none"), admits: annotate("io.bulkhead.egress", " None ")},
		{name: "a mistyped trait", check: "annotation.value",
			refused: annotate("io.bulkhead.traits", "generated-code,multi-agnet"),
			admits:  annotate("io.bulkhead.traits", "generated-code, multi-agent,")},
		{name: "dirty_pipe and the like need a sandbox", check: "annotation.value",
			refused: annotate("io.bulkhead.backend", "runc"), admits: annotate("io.bulkhead.backend", "firecracker")},
		{name: "looser egress", check: "annotation.value", profile: "network.egress = 'public'",
			refused: annotate("io.bulkhead.egress", "open"), admits: annotate("io.bulkhead.egress", "public")},
		{name: "audit mode lowers no floor", check: "floor.namespace", profile: "mode = 'audit'\ntraits = ['multi-agent']",
			refused: namespace(specs.IPCNamespace, "host"), admits: capability(bounding, "CAP_SYS_ADMIN")},
		{name: "a network of its own", check: "floor.namespace", profile: "mode = 'audit'\ntraits = ['untrusted-content']",
			refused: namespace(specs.NetworkNamespace, "host"), admits: namespace(specs.IPCNamespace, "host")},
		{name: "tool-authority", check: "floor.mounts",
			profile: "mode = 'audit'\ntraits = ['tool-authority']\nmounts.allow = ['/srv/work']",
			refused: bind("/srv/other"), admits: bind("/srv/work")},
		{name: "NET_ADMIN on runc under an egress mode", check: "backend.none",
			profile: "backends = ['runc']\ncapabilities.allow = ['NET_ADMIN', 'SYS_NICE']",
			refused: limitedWith("CAP_NET_ADMIN"), admits: limitedWith("CAP_SYS_NICE")},
		{name: "k8s_route_localnet: egress that cannot be enforced", check: "backend.none",
			profile: "network.egress = 'public'",
			refused: backendIs(policy.BackendStatus{}),
			admits:  backendIs(policy.BackendStatus{Egress: []policy.EgressMode{policy.EgressPublic}})},
		{name: "events that cannot be reported", check: "backend.none", profile: "monitor.events = ['exec']",
			refused: backendIs(policy.BackendStatus{}), admits: backendIs(policy.BackendStatus{Events: []string{"exec"}})},
		{name: "a socket that cannot cross", check: "backend.none", profile: "backends = ['gvisor', 'runc']",
			refused: all(bind("/srv/app.sock"), source(socket, nil)),
			admits:  all(bind("/srv/app.sock"), source(socket, nil), annotate("io.bulkhead.backend", "runc"))},
		{name: "a missing source", check: "path.unresolved",
			refused: all(bind("/srv/x"), source(policy.Source{}, fs.ErrNotExist)),
			admits:  mount("bind", "/srv/x", "/not/yet/there")},
		{name: "a long chain", check: "path.unresolved",
			refused: symlinkChain(policy.MaxSymlinks + 1), admits: symlinkChain(policy.MaxSymlinks)},
		{name: "no program", check: "spec.invalid",
			refused: process(func(p *specs.Process) { p.Args = nil }), admits: program("x")},
		{name: "a namespace twice", check: "spec.invalid", admits: nothing,
			refused: linux(func(l *specs.Linux) {
				l.Namespaces = append(l.Namespaces, specs.LinuxNamespace{Type: "pid", Path: "/proc/1/ns/pid"})
			})},
		{name: "too many mounts", check: "spec.limit",
			refused: manyMounts(policy.MaxMounts + 1), admits: manyMounts(policy.MaxMounts)},
		{name: "a long path", check: "spec.limit",
			refused: cwd(strings.Repeat("/a", 2049)), admits: cwd(strings.Repeat("/a", 2048))},
	}
}

func TestEachCheckRefusesItsSetUpAndAdmitsANearMiss(t *testing.T) {
	for _, c := range pairs(t) {
		t.Run(c.check+"/"+c.name, func(t *testing.T) {
			decide := func(edit change) *policy.Decision {
				r := request(t, "ctr-plain")
				edit(r)
				return withProfile(t, c.profile).Admit(r)
			}
			refused := decide(c.refused)
			require.Equal(t, []string{c.check}, checksOf(refused.Violations), refused.Refusal())
			assert.Nil(t, refused.Spec)
			assert.Regexp(t, `^bulkhead: refused \[`+c.check+`\]: [^"\n]+; [^"\n]+$`, refused.Refusal(), "one line, with a fix")
			assert.NotContains(t, refused.Refusal(), "%!")
			assert.Empty(t, decide(c.admits).Violations)
		})
	}
}

// testedElsewhere names the test of each check that is in neither pairs nor fieldCases.
var testedElsewhere = map[string]string{
	"exec.privilege":       "TestExecs",
	"exec.wasm":            "integration: TestWasmRunsJailedAndAnswersToTheTaskAPI",
	"image.wasm-layer":     "TestAnUnusableWasmLayerIsRefused",
	"limits.ceiling":       "TestUpdates",
	"floor.capability":     "TestAnExecCannotBypassTheEgressMode",
	"harden.seccomp":       "TestHardeningFillsGapsOnRuncAlone",
	"harden.paths":         "TestHardeningFillsGapsOnRuncAlone",
	"harden.architectures": "TestAProfileLosesOnlyTheArchitecturesThatTheKernelCannotRun",
	"pod.mismatch":         "TestAPodIsFixedByItsPauseContainer",
	"network.redirect":     "integration: TestAMeshsRedirectIsNeverBypassedInSilence",
	"pod.missing":          "integration: TestOnlyCRICanPutAContainerInAPod",
	"secret.invalid":       "cli: TestCheckTreatsSecretsAsTheShimDoes",
	"runtime.options":      "admission: TestOtherOptionsAreRefused",
	"checkpoint":           "integration: TestCheckpointAndRestoreAreRefused (CVE-2026-119101, CVE-2026-53492)",
	"policy.invalid":       "integration: TestABrokenOrOpenPolicyRunsNothing",
	"host.rootless":        "integration: TestRootlessContainerdIsRefusedButASystemContainerIsNot",
	"audit.unwritable":     "integration: TestAFullAuditDiskRefusesNewWorkAndHoldsUpNoExit",

	"checkpoint.unsupported": "TestWhatCannotBeRestoredIsNotSaved",
	"checkpoint.store":       "sandbox: TestAFailedSaveLeavesTheSandboxRunningAndNoDraft",
	"checkpoint.missing":     "sandbox: TestARestoreIsComparedWithItsCheckpoint",
	"checkpoint.owner":       "sandbox: TestARestoreIsComparedWithItsCheckpoint",
	"checkpoint.build":       "sandbox: TestARestoreIsComparedWithItsCheckpoint",
	"checkpoint.image":       "sandbox: TestARestoreIsComparedWithItsCheckpoint",
	"checkpoint.spec":        "sandbox: TestARestoreIsComparedWithItsCheckpoint",
	"checkpoint.damaged":     "sandbox: TestARestoreIsComparedWithItsCheckpoint",
	"checkpoint.pod":         "sandbox: TestEachMemberOfAPodIsRestoredOnce",
}

func TestEveryCheckIsTestedAndDocumented(t *testing.T) {
	paired := map[string]bool{}
	for _, c := range pairs(t) {
		paired[c.check] = true
	}
	byField := map[string]bool{}
	for _, c := range fieldCases() {
		byField[c.want] = true
	}
	reference, err := os.ReadFile("../docs/checks.md")
	require.NoError(t, err)
	for _, c := range policy.Checks() {
		assert.True(t, paired[c.ID] || byField[c.ID] || testedElsewhere[c.ID] != "", "%s has no test", c.ID)
		row := "| `" + c.ID + "` | " + c.Refuses + " |\n"
		assert.True(t, strings.Contains(string(reference), row), "docs/checks.md lacks the row %s", row)
		delete(paired, c.ID)
	}
	assert.Empty(t, paired, "checks that are not in the catalogue")
}

func TestWaiveAndAuditModeRecordWhatTheyAdmit(t *testing.T) {
	waivable := map[string]bool{}
	for _, c := range policy.Checks() {
		waivable[c.ID] = c.Waivable
	}
	for _, c := range pairs(t) {
		if strings.Contains(c.profile, "waive") || strings.Contains(c.profile, "mode") {
			continue
		}
		r := request(t, "ctr-plain")
		c.refused(r)
		audited := withProfile(t, c.profile+"\nmode = 'audit'").Admit(r)
		if !waivable[c.check] {
			// Audit mode does relax the profile's own egress.
			assert.Equal(t, strings.Contains(c.name, "k8s_route_localnet"), audited.Admitted(), c.name)
			continue
		}
		for _, d := range []*policy.Decision{audited, withProfile(t, c.profile+"\nwaive = ['"+c.check+"']").Admit(r)} {
			assert.Empty(t, d.Violations, c.name)
			assert.Equal(t, []string{c.check}, checksOf(d.Waived), c.name)
		}
	}
}
