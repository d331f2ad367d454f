package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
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
	onEachBackend(t, "", func(t *testing.T, h *host) {
		got := h.ctrRun(newID(), "echo ran", "--rm", "--privileged", "--net-host")
		assert.Empty(t, got.stdout)
		for _, check := range []string{
			"capability.dangerous", "device.host", "device.rule", "namespace.host-network", "mount.sys-writable",
		} {
			assert.Contains(t, got.stderr, "["+check+"]")
		}
	})
}

func TestTheHostsNamespaceIsKnownUnderAnotherName(t *testing.T) {
	alias := writeFile(t, filepath.Join(t.TempDir(), "innocent"), "")
	require.NoError(t, syscall.Mount("/proc/self/ns/net", alias, "", syscall.MS_BIND, ""))
	defer func() { assert.NoError(t, syscall.Unmount(alias, 0)) }()
	network := oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: alias})
	onEachBackend(t, "", func(_ *testing.T, h *host) { h.requireCreateRefused("namespace.host-network", network) })
}

func TestAWaivedCheckIsAdmittedAndAudited(t *testing.T) {
	fetch := fmt.Sprintf("wget -qO- http://127.0.0.1:%d/", serveText(t, "the host"))
	for _, profile := range []string{"waive = ['namespace.host-network']", "mode = 'audit'"} {
		onEachBackend(t, profile, func(t *testing.T, h *host) {
			c := h.newContainer(newID(), fetch, oci.WithHostNamespace(specs.NetworkNamespace)).start(nil)
			got := c.finish()
			if h.backend == "firecracker" {
				assert.Contains(t, h.auditRecords(c.ID())[0].Changes[0], "loopback alone")
			} else {
				assert.Equal(t, result{stdout: "the host"}, got)
			}
			assert.Equal(t, "namespace.host-network", h.auditRecords(c.ID())[0].Waived[0].Check)
			h.requireCreateRefused("floor.namespace", oci.WithHostNamespace(specs.NetworkNamespace),
				annotate("io.bulkhead.egress", "none"))
		})
	}
}

func TestANamespaceIsSharedOnlyUnderTheSameProfile(t *testing.T) {
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", `
[profiles.other]
backends = ["runc"]
[[rules]]
match.annotations.team = "other"
profile = "other"`)
	first := h.startIdle()
	joinFirst := joinNamespaceOf(first, specs.PIDNamespace, "pid")
	assert.Contains(t, h.run("ps", joinFirst).stdout, "echo ready")
	assert.Contains(t, h.requireCreateRefused("namespace.join", joinFirst, annotate("team", "other")), first.ID())

	unrelated, _ := startBystander(t)
	h.requireCreateRefused("namespace.join", networkAt(fmt.Sprintf("/proc/%d/ns/net", unrelated)))
}

func TestAnExecGetsNoMoreThanItsContainer(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		_, err := c.addExec("true", nil, func(p *specs.Process) { p.Capabilities.Ambient = []string{"CAP_SYS_ADMIN"} })
		h.requireRefused("exec.privilege", err)
		_, err = c.addExec("true", nil, func(p *specs.Process) { p.Cwd = "/proc/self/fd/7" })
		h.requireRefused("process.cwd", err)
		if h.backend != "firecracker" { // A VM's writable layer and /proc are the guest's own.
			require.Zero(t, c.exec("ln -s /proc/self/exe /planted").code)
			_, err = c.addExec("true", nil, func(p *specs.Process) { p.Args = []string{"/planted"} })
			h.requireRefused("process.program", err)
		}

		const privileges = "grep -E 'CapEff|NoNewPrivs' /proc/self/status"
		bare := c.startExec(privileges, nil, func(p *specs.Process) {
			p.Capabilities = nil
			p.NoNewPrivileges = false
		}).finish()
		assert.Equal(t, c.exec(privileges), bare)

		opened := &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: true, Access: "rwm"}}}
		h.requireRefused("device.rule", c.task.Update(h.ctx, containerd.WithResources(opened)))
	})
}

func TestRuncGetsSeccompAndMaskedPathsThatTheClientLeftOut(t *testing.T) {
	const probe = `grep Seccomp: /proc/self/status
		unshare -U true 2>/dev/null || echo no user namespace
		grep -c ' /proc/sys ' /proc/mounts`
	bare := oci.Compose(oci.WithMaskedPaths(nil), oci.WithReadonlyPaths(nil))
	h := newHost(t, sharedDaemon(t), "default")
	assert.Equal(t, "Seccomp:\t2\nno user namespace\n1\n", h.withProfile("runc", "").run(probe, bare).stdout)
	assert.Equal(t, "Seccomp:\t0\n0\n",
		h.withProfile("runc", "waive = ['harden.seccomp', 'harden.paths']").run(probe, bare).stdout)
}

// networkHook returns an OCI hook that gives the container a veth, as nerdctl's does.
func networkHook(t *testing.T) (path string, spec oci.SpecOpts) {
	path = writeScript(t, filepath.Join(t.TempDir(), "hook"), `set -e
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
	return path, editSpec(func(s *specs.Spec) { s.Hooks = &specs.Hooks{CreateRuntime: hook("up"), Poststop: hook("down")} })
}

// serveText answers HTTP on every address of the test's own network namespace.
func serveText(t *testing.T, text string) (port int) {
	listener, err := net.Listen("tcp", ":0")
	require.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, text)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return listener.Addr().(*net.TCPAddr).Port
}

func TestAnAllowedHookSetsUpTheNetwork(t *testing.T) {
	hook, withHook := networkHook(t)
	fetch := fmt.Sprintf("wget -qO- http://192.0.2.1:%d/", serveText(t, "reached"))
	onEachBackend(t, fmt.Sprintf("hooks.allow = [%q]", hook), func(t *testing.T, h *host) {
		assert.Equal(t, result{stdout: "reached"},
			h.run(fetch, withHook, annotate("nerdctl/networks", "bridge"), annotate("other", "withheld")))
		assert.Contains(t, readFile(hook+".up"), "nerdctl/networks")
		assert.NotContains(t, readFile(hook+".up"), "withheld")
		require.NoError(t, os.Remove(hook+".down"), "the poststop hook must have run")

		require.NoError(t, os.Remove(hook+".up"))
		h.withProfile(h.backend, "").requireCreateRefused("hook.program", withHook)
		assert.NoFileExists(t, hook+".up")
	})
}

func TestGeneratedCodeGetsItsFloor(t *testing.T) {
	builtInBackendsOnly(t)
	hook, withHook := networkHook(t)
	trait := annotate("io.bulkhead.traits", "generated-code")
	probe := fmt.Sprintf("grep CapBnd /proc/self/status; wget -qO- http://192.0.2.1:%d/", serveText(t, "reached"))
	onEachBackend(t, fmt.Sprintf("hooks.allow = [%q]", hook), func(t *testing.T, h *host) {
		if h.usesHostKernel() {
			assert.Contains(t, h.requireCreateRefused("backend.none", trait),
				"trait generated-code needs sandbox isolation")
			return
		}
		got := h.run(probe, withHook, trait)
		assert.Equal(t, "CapBnd:\t00000000000004fb\n", got.stdout)
		assert.Contains(t, got.stderr, "unreachable")
		assert.Equal(t, "CapBnd:\t00000000000004fb\n", h.startIdle(trait).exec("grep CapBnd /proc/self/status").stdout)
		assert.Contains(t, h.run(probe, withHook, annotate("io.bulkhead.traits", "untrusted-content")).stderr, "refused")
	})
}

func TestAUserNamespaceCanReachItsPinnedMounts(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		ids := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}
		if h.backend == "firecracker" {
			assert.Contains(t, h.requireCreateRefused("backend.none", oci.WithUserNamespace(ids, ids)),
				"does not map user IDs")
			return
		}
		work, id := t.TempDir(), newID()
		require.NoError(t, os.Chown(work, 100000, 100000))
		meta, err := h.client.NewContainer(h.ctx, id,
			containerd.WithRuntime(runtimeName, &runtimeoptions.Options{ConfigPath: h.policy}),
			containerd.WithRemappedSnapshot(id, h.image, 100000, 100000),
			containerd.WithNewSpec(oci.WithImageConfig(h.image), oci.WithProcessArgs("touch", "/work/file"),
				oci.WithCgroup(cgroupRoot+"/"+id),
				oci.WithUserNamespace(ids, ids), bind(work, "/work")))
		require.NoError(t, err)
		c := &container{process: process{host: h}, meta: meta}
		defer c.remove()
		assert.Equal(t, result{}, c.start(nil).finish())
		var st syscall.Stat_t
		require.NoError(t, syscall.Stat(work+"/file", &st))
		assert.EqualValues(t, 100000, st.Uid)
	})
}
