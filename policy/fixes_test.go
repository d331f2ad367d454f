package policy_test

import (
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// An attempt is a profile, and what is done to an ordinary request.
type attempt struct {
	profile string
	edit    change
}

// A refusal is an attempt that fails. fixes has each fix that its message names, and the attempt that follows it.
// notNamed is a fix that suggests itself, but does not work.
type refusal struct {
	attempt
	fixes    map[string]attempt
	notNamed string
}

const (
	onGVisor      = "backends = ['gvisor']\n"
	onFirecracker = "backends = ['firecracker']\n"
	runcFirst     = "backends = ['runc', 'gvisor']\n"
	generatedCode = "traits = ['generated-code']\n"
)

func special(path string, kind fs.FileMode) change {
	return all(bind(path), source(policy.Source{Location: at(path), Type: kind}, nil))
}

// backendRefusals are the reasons for which a backend is passed over.
func backendRefusals(t *testing.T) map[string]refusal {
	const disk, gpu, shared = "limits.disk = '1GiB'\n", "gpu = true\n", "rootfs = 'shared'\n"
	const netAdmin = "capabilities.allow = ['NET_ADMIN']\n"
	const devices, hooks = "waive = ['device.host', 'device.rule']\n", "hooks.allow = ['/opt/hook']\n"
	const vm = "traits = ['regulated-data']\n"
	socket, fifo := special("/srv/app.sock", fs.ModeSocket), special("/srv/fifo", fs.ModeNamedPipe)
	nvidia, kvm := device("/dev/nvidia0", "c", 195, 0), device("/dev/kvm", "c", 10, 232)
	containerHook := hook("createContainer", specs.Hook{Path: "/opt/hook"})
	userNamespace := all(namespace(specs.UserNamespace, ""), linux(func(l *specs.Linux) {
		l.UIDMappings = []specs.LinuxIDMapping{{HostID: 100000, Size: 65536}}
	}))
	onRuncTerms := admit(t, withProfile(t, runcFirst), "ctr-plain").Fingerprint()
	neighbour := joins(policy.Namespace{Users: []policy.NamespaceUser{{ID: "a", Fingerprint: onRuncTerms}}})
	module := all(program("/a.wasm"), func(r *policy.Request) {
		host(r).Entry = func(int, string) (policy.Entry, error) { return policy.Entry{}, nil }
		host(r).Module = func(int, string) bool { return true }
	})
	rule := func(text string) string { return "monitor.rules = [{ " + text + " }]\n" }
	silent := backendIs(policy.BackendStatus{})

	return map[string]refusal{
		"isolation": {attempt{onGVisor + vm, nothing}, map[string]attempt{
			"use a profile with firecracker first": {onFirecracker + vm, nothing},
		}, "runc"},
		"a disk limit on gVisor": {attempt{onGVisor + disk, nothing}, map[string]attempt{
			"remove the limit":                     {onGVisor, nothing},
			"set rootfs = 'ephemeral'":             {onGVisor + disk + "rootfs = 'ephemeral'", nothing},
			"use a profile with firecracker first": {onFirecracker + disk, nothing},
		}, ""},
		"a disk limit on runc": {attempt{onRunc + "\n" + disk, nothing}, map[string]attempt{
			"use a profile with firecracker first": {onFirecracker + disk, nothing},
		}, "ephemeral"},
		"a shared root": {attempt{onFirecracker + shared, nothing}, map[string]attempt{
			"set rootfs = 'persistent'":       {onFirecracker + "rootfs = 'persistent'", nothing},
			"use a profile with gvisor first": {onGVisor + shared, nothing},
		}, "runc"},
		"a shared root for a VM's trait": {attempt{onFirecracker + shared + vm, nothing}, map[string]attempt{
			"set rootfs = 'persistent'": {onFirecracker + vm, nothing},
		}, "gvisor"},
		"a GPU": {attempt{onFirecracker + gpu, nvidia}, map[string]attempt{
			"remove the GPU":                  {onFirecracker + gpu, nothing},
			"use a profile with gvisor first": {onGVisor + gpu, nvidia},
		}, ""},
		"a GPU for a VM's trait": {attempt{onFirecracker + gpu + vm, nvidia}, map[string]attempt{
			"remove the GPU": {onFirecracker + gpu + vm, nothing},
		}, "gvisor"},
		"NET_ADMIN on runc": {attempt{onRunc + "\n" + netAdmin, limitedWith("CAP_NET_ADMIN")}, map[string]attempt{
			"drop that": {onRunc + "\n" + netAdmin, limitedWith("CAP_KILL")},
			"use a profile with gvisor or firecracker first": {netAdmin, limitedWith("CAP_NET_ADMIN")},
		}, ""},
		"a socket": {attempt{"", socket}, map[string]attempt{
			"connect over TCP":              {"", nothing},
			"use a profile with runc first": {runcFirst, socket},
		}, ""},
		"a socket, with a trait": {attempt{generatedCode, socket}, map[string]attempt{
			"connect over TCP": {generatedCode, nothing},
		}, "runc"},
		"a socket, with runc second": {attempt{"backends = ['gvisor', 'runc']", socket}, map[string]attempt{
			"io.bulkhead.backend=runc": {
				"backends = ['gvisor', 'runc']", all(socket, annotate(policy.AnnotationBackend, "runc"))},
		}, ""},
		"a socket, with a backend named": {
			attempt{runcFirst, all(socket, annotate(policy.AnnotationBackend, "gvisor"))}, map[string]attempt{
				"remove io.bulkhead.backend, and use a profile with runc first": {runcFirst, socket},
			}, ""},
		"a FIFO": {attempt{onFirecracker, fifo}, map[string]attempt{
			"use a file": {onFirecracker, bind("/srv/file")},
		}, ""},
		"a device": {attempt{onFirecracker + devices, kvm}, map[string]attempt{
			"remove the device": {onFirecracker + devices, nothing},
		}, ""},
		"a hook": {attempt{onFirecracker + hooks, containerHook}, map[string]attempt{
			"remove the hook":                 {onFirecracker + hooks, nothing},
			"use a profile with gvisor first": {onGVisor + hooks, containerHook},
		}, ""},
		"a user namespace": {attempt{onFirecracker, userNamespace}, map[string]attempt{
			"or the user namespace":           {onFirecracker, nothing},
			"use a profile with gvisor first": {onGVisor, userNamespace},
		}, ""},
		"another container's namespace": {attempt{"", neighbour}, map[string]attempt{
			"give the container its own":    {"", namespace(specs.PIDNamespace, "")},
			"use a profile with runc first": {runcFirst, neighbour},
		}, ""},
		"a module": {attempt{onGVisor, module}, map[string]attempt{"use wasm": {"backends = ['wasm']", module}}, ""},
		"a missing backend": {attempt{onGVisor, without("gvisor")}, map[string]attempt{
			"install it": {onGVisor, without()},
		}, "use a profile"},
		"the events of a rule": {attempt{rule("event = 'exec', action = 'kill', program = 'nc'"), silent}, map[string]attempt{
			"remove them from monitor.events and monitor.rules": {"", silent},
		}, ""},
		"denying a write": {attempt{rule("event = 'write', action = 'deny', path = '/etc/*'"), nothing}, map[string]attempt{
			"replace the rule with a read-only root": {"", func(r *policy.Request) { r.Spec.Root.Readonly = true }},
			"use the action kill":                    {rule("event = 'write', action = 'kill', path = '/etc/*'"), nothing},
		}, "use a profile"},
		"denying a connection": {
			attempt{rule("event = 'connect', action = 'deny', address = '10.0.0.1'"), nothing}, map[string]attempt{
				"replace the rule with network.allow": {"network = { egress = 'allowlist', allow = ['a.test'] }", nothing},
				"use the action kill": {
					rule("event = 'connect', action = 'kill', address = '10.0.0.1'"), nothing},
			}, ""},
		"denying a name": {attempt{rule("event = 'exec', action = 'deny', program = 'nc'"), nothing}, map[string]attempt{
			"name programs by their full paths": {rule("event = 'exec', action = 'deny', program = '/bin/nc'"), nothing},
			"use the action kill":               {rule("event = 'exec', action = 'kill', program = 'nc'"), nothing},
		}, ""},
	}
}

// checkRefusals are those of the checks whose fix changes the profile, or depends on the request. For the rest, the near
// miss in pairs is the fix.
func checkRefusals() map[string]refusal {
	ptrace := capability(bounding, "CAP_SYS_PTRACE")
	nice := process(func(p *specs.Process) { p.Scheduler = &specs.Scheduler{Policy: specs.SchedOther, Nice: -5} })
	nvidia := device("/dev/nvidia0", "c", 195, 0)
	hookAt := func(path string) change { return hook("poststop", specs.Hook{Path: path}) }
	rootOwnsOnlyOpt := func(r *policy.Request) {
		host(r).Program = func(p string) (policy.Program, error) {
			return policy.Program{Path: p, RootOnly: strings.HasPrefix(p, "/opt/")}, nil
		}
	}
	flag := func(name string) change { return annotate("dev.gvisor.flag."+name, "true") }
	onlyRunc := annotate(policy.AnnotationBackend, "runc")
	hostNetwork := namespace(specs.NetworkNamespace, "host")
	const authority = "traits = ['tool-authority']\n"

	return map[string]refusal{
		"a capability": {attempt{"", ptrace}, map[string]attempt{
			"drop --privileged and added capabilities": {"", nothing},
			"list them in capabilities.allow":          {"capabilities.allow = ['CAP_SYS_PTRACE']", ptrace},
		}, ""},
		"a capability that a trait drops": {attempt{generatedCode, ptrace}, map[string]attempt{
			"drop --privileged and added capabilities": {generatedCode, nothing},
		}, "capabilities.allow"},
		"a priority": {attempt{"", nice}, map[string]attempt{
			"list SYS_NICE in capabilities.allow": {"capabilities.allow = ['SYS_NICE']", nice},
		}, ""},
		"a GPU": {attempt{"", nvidia}, map[string]attempt{"set gpu = true": {"gpu = true", nvidia}}, ""},
		"the host's network": {attempt{"", hostNetwork}, map[string]attempt{
			"drop --network host or hostNetwork, and publish ports": {"", nothing},
		}, ""},
		"the host's network, with no egress": {attempt{generatedCode, hostNetwork}, map[string]attempt{
			"drop --network host": {generatedCode, nothing},
		}, "publish ports"},

		"a home directory": {attempt{"", bind("/home/me")}, map[string]attempt{
			"mount a narrower path": {"", bind("/home/me/project")},
		}, ""},
		"the host's root": {attempt{"", bind("/")}, map[string]attempt{"mount a narrower path": {"", bind("/srv")}}, ""},
		"a system directory": {attempt{"", bind("/etc")}, map[string]attempt{
			"mount a copy": {"", bind("/srv/etc")},
		}, "narrower"},
		"a credential": {attempt{"", bind("/home/me/.ssh/id_ed25519")}, map[string]attempt{
			"mount a copy": {"", bind("/srv/deploy-key")},
		}, "narrower"},
		"a runtime's socket": {attempt{"", bind("/srv/docker.sock")}, map[string]attempt{
			"remove the mount": {"", nothing},
		}, "narrower"},
		"a device": {attempt{"", special("/srv/disk", fs.ModeDevice)}, map[string]attempt{
			"remove the mount": {"", nothing},
		}, "copy"},
		"the time zone": {attempt{"", bind("/etc/localtime")}, map[string]attempt{
			"mount it read-only": {"", bind("/etc/localtime", "ro")},
		}, ""},
		"a harmless name for a protected file": {
			attempt{"", all(bind("/etc/ssl/certs/link"), source(policy.Source{Location: at("/etc/shadow")}, nil))},
			map[string]attempt{"mount a copy": {"", bind("/srv/certs")}}, "read-only"},
		"outside mounts.allow": {attempt{"mounts.allow = ['/srv/work']", bind("/data")}, map[string]attempt{
			"move the files there":           {"mounts.allow = ['/srv/work']", bind("/srv/work/data")},
			"add the directory to that list": {"mounts.allow = ['/srv/work', '/data']", bind("/data")},
		}, ""},
		"tool-authority": {attempt{authority, bind("/data")}, map[string]attempt{
			"list the directory in mounts.allow": {authority + "mounts.allow = ['/data']", bind("/data")},
		}, ""},
		"a log file": {attempt{"mounts.allow = ['/srv/work']", logTo("file:///data/log")}, map[string]attempt{
			"write it to a directory of that list": {"mounts.allow = ['/srv/work']", logTo("file:///srv/work/log")},
			"add its directory":                    {"mounts.allow = ['/srv/work', '/data']", logTo("file:///data/log")},
		}, ""},

		"a hook": {attempt{"", hookAt("/opt/hook")}, map[string]attempt{
			"remove it, or list it in hooks.allow": {"hooks.allow = ['/opt/hook']", hookAt("/opt/hook")},
		}, ""},
		"a hook that others can change": {attempt{"", all(hookAt("/srv/hook"), rootOwnsOnlyOpt)}, map[string]attempt{
			"install it where only root": {"hooks.allow = ['/opt/hook']", all(hookAt("/opt/hook"), rootOwnsOnlyOpt)},
		}, "or list it"},
		"a relative hook": {attempt{"", hookAt("hook")}, map[string]attempt{
			"name it by its absolute path": {"hooks.allow = ['/opt/hook']", hookAt("/opt/hook")},
		}, "or list it"},
		"a logger": {attempt{"", logTo("binary:///opt/log")}, map[string]attempt{
			"or list it in loggers.allow": {"loggers.allow = ['/opt/log']", logTo("binary:///opt/log")},
		}, ""},
		"a logger that others can change": {attempt{"", all(logTo("binary:///srv/log"), rootOwnsOnlyOpt)}, map[string]attempt{
			"install it where only root": {"loggers.allow = ['/opt/log']", all(logTo("binary:///opt/log"), rootOwnsOnlyOpt)},
		}, "or list it"},
		"nerdctl's plugins": {attempt{"", nerdctlHook("/usr/bin/nerdctl", "CNI_PATH=/srv/cni")}, map[string]attempt{
			"move them to /opt/cni/bin": {"", nerdctlHook("/usr/bin/nerdctl", "CNI_PATH=/opt/cni/bin")},
			"list /usr/bin/nerdctl in hooks.allow": {
				"hooks.allow = ['/usr/bin/nerdctl']", nerdctlHook("/usr/bin/nerdctl", "CNI_PATH=/srv/cni")},
		}, ""},

		"a flag that runsc takes": {attempt{"", flag("strace")}, map[string]attempt{
			"list it in annotations.allow": {"annotations.allow = ['dev.gvisor.flag.strace']", flag("strace")},
		}, ""},
		"a flag that runsc refuses": {attempt{"", flag("net-raw")}, map[string]attempt{
			"remove it": {"", nothing},
		}, "annotations.allow"},
		"runsc's flag for setuid": {attempt{"", flag("allow-suid")}, map[string]attempt{
			"remove it, and set setuid = true": {"setuid = true", nothing},
		}, "annotations.allow"},
		"runsc's flag for setuid, with a trait": {attempt{generatedCode, flag("allow-suid")}, map[string]attempt{
			"remove it": {generatedCode, nothing},
		}, "setuid = true"},
		"runsc's flag for the root": {attempt{"", flag("file-access")}, map[string]attempt{
			"remove it, and set rootfs = 'shared'": {"rootfs = 'shared'", nothing},
		}, "annotations.allow"},
		"CRI-O's annotation": {attempt{"", annotate("io.kubernetes.cri-o.SandboxID", "x")}, map[string]attempt{
			"remove it": {"", nothing},
		}, "annotations.allow"},
		"a backend outside the profile": {attempt{"", onlyRunc}, map[string]attempt{
			"add runc to that profile": {"backends = ['gvisor', 'runc']", onlyRunc},
		}, ""},
		"a backend that a trait rules out": {attempt{generatedCode, onlyRunc}, map[string]attempt{
			"remove the annotation": {generatedCode, nothing},
		}, "add runc"},
		"an old runc": {attempt{onRunc, runcIs("1.1.5")}, map[string]attempt{
			"upgrade it":         {onRunc, runcIs("1.4.0")},
			"waive runc.version": {onRunc + "\nwaive = ['runc.version']", runcIs("1.1.5")},
		}, ""},
	}
}

func TestEachFixThatARefusalNamesGetsTheRequestAdmitted(t *testing.T) {
	for kind, refusals := range map[string]map[string]refusal{"backend": backendRefusals(t), "check": checkRefusals()} {
		for name, c := range refusals {
			t.Run(kind+"/"+name, func(t *testing.T) {
				refused := admit(t, withProfile(t, c.profile), "ctr-plain", c.edit)
				require.False(t, refused.Admitted())
				for fix, next := range c.fixes {
					assert.Contains(t, refused.Refusal(), fix)
					assert.Empty(t, admit(t, withProfile(t, next.profile), "ctr-plain", next.edit).Violations, fix)
				}
				if c.notNamed != "" {
					assert.NotContains(t, refused.Refusal(), c.notNamed)
				}
			})
		}
	}
}

func TestEachFixThatAWarningNamesEndsIt(t *testing.T) {
	const allow = "network.allow = ['a.test']\n"
	const allowlist = "network.egress = 'allowlist'\n"
	for _, c := range []struct{ profile, fix, fixed string }{
		{"setuid = true\n" + generatedCode, "remove setuid", generatedCode},
		{"setuid = true\n" + generatedCode, "replace the trait with network.egress = 'allowlist'", "setuid = true\n" + allowlist},
		{"setuid = true\n" + onFirecracker, "remove it", onFirecracker},
		{onGVisor + "traits = 'multi-tenant'", "add one that does", "traits = 'multi-tenant'"},
		{allow, "set network.egress to allowlist", allow + allowlist},
		{allow + allowlist + "network.deny = 'a.test'", "narrow network.deny", allow + allowlist + "network.deny = 'a.test:80'"},
		{"network = { egress = 'none', deny = 'b.test' }", "add an entry", allow + allowlist + "network.deny = 'b.test'"},
		{"[profiles.spare]", "add a rule", "[profiles.spare]\n[[rules]]\nmatch.namespace = 'ci'\nprofile = 'spare'"},
		{"mounts.allow = ['/etc/app']", "keep the files elsewhere", "mounts.allow = ['/srv/app']"},
	} {
		namesFix := func(p policy.Problem) bool { return strings.Contains(p.Message, c.fix) }
		assert.True(t, slices.ContainsFunc(withProfile(t, c.profile).Warnings(), namesFix), c.fix)
		assert.Empty(t, withProfile(t, c.fixed).Warnings(), c.fix)
	}
}
