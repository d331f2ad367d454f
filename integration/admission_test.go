package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAPrivilegedContainerIsToldEverythingAtOnce(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		got := n.ctrRun(newID(), "echo ran", "--rm", "--privileged", "--net-host")
		assert.Empty(t, got.stdout)
		for _, check := range []string{"capability.dangerous", "device.host", "device.rule", "namespace.host-network", "mount.sys-writable"} {
			assert.Contains(t, got.stderr, "["+check+"]")
		}
	})
}

func TestTheNodesNamespaceIsKnownUnderAnotherName(t *testing.T) {
	alias := write(t, filepath.Join(t.TempDir(), "innocent"), "")
	require.NoError(t, syscall.Mount("/proc/self/ns/net", alias, "", syscall.MS_BIND, ""))
	defer func() { assert.NoError(t, syscall.Unmount(alias, 0)) }()
	network := oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: alias})
	onEachBackend(t, "", func(_ *testing.T, n *node) { n.refusal("namespace.host-network", network) })
}

func TestAWaivedCheckIsAdmittedAndAudited(t *testing.T) {
	fetch := fmt.Sprintf("wget -qO- http://127.0.0.1:%d/", serveText(t, "the node"))
	for _, profile := range []string{"waive = ['namespace.host-network']", "mode = 'audit'"} {
		onEachBackend(t, profile, func(t *testing.T, n *node) {
			b := n.define(newID(), fetch, oci.WithHostNamespace(specs.NetworkNamespace)).start(nil)
			if got := b.finish(); n.backend == "firecracker" {
				assert.Contains(t, n.records(b.ID())[0].Changes[0], "loopback alone")
			} else {
				assert.Equal(t, result{stdout: "the node"}, got)
			}
			assert.Equal(t, "namespace.host-network", n.records(b.ID())[0].Waived[0].Check)
			n.refusal("floor.namespace", oci.WithHostNamespace(specs.NetworkNamespace), annotate("io.bulkhead.egress", "none"))
		})
	}
}

func TestANamespaceIsSharedOnlyUnderTheSameTerms(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", `
[profiles.other]
backends = ["runc"]
[[rules]]
match.annotations.team = "other"
profile = "other"`)
	first := n.serve()
	assert.Contains(t, n.run("ps", joining(first, specs.PIDNamespace, "pid")).stdout, "echo ready")
	assert.Contains(t, n.refusal("namespace.join", joining(first, specs.PIDNamespace, "pid"), annotate("team", "other")), first.ID())

	stranger := exec.Command("sleep", "1000")
	stranger.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	require.NoError(t, stranger.Start())
	defer func() { _, _ = stranger.Process.Kill(), stranger.Wait() }()
	n.refusal("namespace.join", oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: fmt.Sprintf("/proc/%d/ns/net", stranger.Process.Pid)}))
}

func TestAnExecGetsNoMoreThanItsContainer(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		_, err := b.addExec("true", nil, func(p *specs.Process) { p.Capabilities.Ambient = []string{"CAP_SYS_ADMIN"} })
		n.requireRefused("exec.privilege", err)
		_, err = b.addExec("true", nil, func(p *specs.Process) { p.Cwd = "/proc/self/fd/7" })
		n.requireRefused("process.cwd", err)
		if n.backend != "firecracker" { // whose writable layer and /proc are the guest's own
			require.Zero(t, b.exec("ln -s /proc/self/exe /planted").code)
			_, err = b.addExec("true", nil, func(p *specs.Process) { p.Args = []string{"/planted"} })
			n.requireRefused("process.program", err)
		}

		const privileges = "grep -E 'CapEff|NoNewPrivs' /proc/self/status"
		bare := b.startExec(privileges, nil, func(p *specs.Process) { p.Capabilities, p.NoNewPrivileges = nil, false }).finish()
		assert.Equal(t, b.exec(privileges), bare)

		opened := &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}}
		n.requireRefused("device.rule", b.task.Update(n.ctx, containerd.WithResources(opened)))
	})
}

func TestRuncGetsSeccompAndMaskedPathsThatTheClientLeftOut(t *testing.T) {
	const probe = "grep Seccomp: /proc/self/status; unshare -U true 2>/dev/null || echo no user namespace; grep -c ' /proc/sys ' /proc/mounts"
	bare := oci.Compose(oci.WithMaskedPaths(nil), oci.WithReadonlyPaths(nil))
	n := newNode(t, sharedDaemon(t), "default")
	assert.Equal(t, "Seccomp:\t2\nno user namespace\n1\n", n.withProfile("runc", "").run(probe, bare).stdout)
	assert.Equal(t, "Seccomp:\t0\n0\n", n.withProfile("runc", "waive = ['harden.seccomp', 'harden.paths']").run(probe, bare).stdout)
}

// wireNetwork is a hook that gives the container an interface, as nerdctl's does.
func wireNetwork(t *testing.T) (path string, spec oci.SpecOpts) {
	path = script(t, filepath.Join(t.TempDir(), "hook"), `set -e
state=$(cat)
echo "$state" >"$0.$1"
[ "$1" = up ] || { ip link delete test0 2>/dev/null; exit 0; }
pid=$(echo "$state" | sed 's/.*"pid": *\([0-9]*\).*/\1/')
ip link add test0 type veth peer name eth0 netns "$pid"
ip address add 192.0.2.1/24 dev test0
ip link set test0 up
nsenter --net="/proc/$pid/ns/net" sh -c 'ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up'
`)
	hook := func(arg string) []specs.Hook {
		return []specs.Hook{{Path: path, Args: []string{path, arg}, Env: []string{"PATH=" + os.Getenv("PATH")}}}
	}
	return path, edit(func(s *specs.Spec) { s.Hooks = &specs.Hooks{CreateRuntime: hook("up"), Poststop: hook("down")} })
}

// serveText answers HTTP on every address of the test's own network namespace.
func serveText(t *testing.T, text string) (port int) {
	listener, err := net.Listen("tcp", ":0")
	require.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) })}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return listener.Addr().(*net.TCPAddr).Port
}

func TestAnAllowedHookWiresTheNetwork(t *testing.T) {
	hook, wired := wireNetwork(t)
	fetch := fmt.Sprintf("wget -qO- http://192.0.2.1:%d/", serveText(t, "reached"))
	onEachBackend(t, fmt.Sprintf("hooks.allow = [%q]", hook), func(t *testing.T, n *node) {
		assert.Equal(t, result{stdout: "reached"}, n.run(fetch, wired, annotate("nerdctl/networks", "bridge"), annotate("other", "withheld")))
		assert.Contains(t, read(hook+".up"), "nerdctl/networks")
		assert.NotContains(t, read(hook+".up"), "withheld")
		require.NoError(t, os.Remove(hook+".down"), "the poststop hook must have run")

		require.NoError(t, os.Remove(hook+".up"))
		n.withProfile(n.backend, "").refusal("hook.program", wired)
		assert.NoFileExists(t, hook+".up")
	})
}

func TestGeneratedCodeGetsItsFloor(t *testing.T) {
	hook, wired := wireNetwork(t)
	trait := annotate("io.bulkhead.traits", "generated-code")
	probe := fmt.Sprintf("grep CapBnd /proc/self/status; wget -qO- http://192.0.2.1:%d/", serveText(t, "reached"))
	onEachBackend(t, fmt.Sprintf("hooks.allow = [%q]", hook), func(t *testing.T, n *node) {
		if n.onRunc() {
			assert.Contains(t, n.refusal("backend.none", trait), "trait generated-code needs sandbox isolation")
			return
		}
		got := n.run(probe, wired, trait)
		assert.Equal(t, "CapBnd:\t00000000000004fb\n", got.stdout)
		assert.Contains(t, got.stderr, "unreachable")
		assert.Equal(t, "CapBnd:\t00000000000004fb\n", n.serve(trait).exec("grep CapBnd /proc/self/status").stdout)
		assert.Contains(t, n.run(probe, wired, annotate("io.bulkhead.traits", "untrusted-content")).stderr, "refused")
	})
}

func TestAUserNamespaceCanReachItsPinnedMounts(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		ids := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}
		if n.backend == "firecracker" {
			assert.Contains(t, n.refusal("backend.none", oci.WithUserNamespace(ids, ids)), "does not map user IDs")
			return
		}
		work, id := t.TempDir(), newID()
		require.NoError(t, os.Chown(work, 100000, 100000))
		c, err := n.client.NewContainer(n.ctx, id, containerd.WithRuntime(runtimeName, &runtimeoptions.Options{ConfigPath: n.policy}),
			containerd.WithRemappedSnapshot(id, n.image, 100000, 100000),
			containerd.WithNewSpec(oci.WithImageConfig(n.image), oci.WithProcessArgs("touch", "/work/file"), oci.WithCgroup(cgroupRoot+"/"+id),
				oci.WithUserNamespace(ids, ids), bind(work, "/work")))
		require.NoError(t, err)
		b := &box{proc: proc{n: n}, container: c}
		defer b.remove()
		assert.Equal(t, result{}, b.start(nil).finish())
		var st syscall.Stat_t
		require.NoError(t, syscall.Stat(work+"/file", &st))
		assert.EqualValues(t, 100000, st.Uid)
	})
}
