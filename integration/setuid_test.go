package integration

import (
	"encoding/binary"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// aloneAndInAPod runs a subtest for each backend and each placement. The pause container has no_new_privs, as CRI's does.
func aloneAndInAPod(t *testing.T, settings string, test func(t *testing.T, h *host, placement oci.SpecOpts)) {
	onBackends(t, func(t *testing.T, backend string) {
		t.Run("alone", func(t *testing.T) {
			test(t, newHost(t, sharedDaemon(t), "default").withProfile(backend, settings), oci.Compose())
		})
		t.Run("in a pod", func(t *testing.T) {
			h := newHost(t, sharedDaemon(t), "k8s.io").withProfile(backend, settings)
			test(t, h, inPod(h.startPod(oci.WithNoNewPrivileges)))
		})
	})
}

// startWithSetuidProbe starts a container whose root has /setuid, a copy of the probe that is setuid root.
func (h *host) startWithSetuidProbe(opts ...oci.SpecOpts) *container {
	const script = "cp /probe /setuid; chmod 4755 /setuid; " + runForever
	c := h.newContainer(newID(), script, withProbe(h, "/probe"), oci.Compose(opts...)).start(nil)
	c.awaitOutput("ready")
	return c
}

// execAsUser runs a script as a user who has no capabilities. It asks for no_new_privs only if noNewPrivs is set.
func (c *container) execAsUser(script string, noNewPrivs bool) result {
	return c.startExec(script, nil, func(p *specs.Process) {
		p.User = specs.User{UID: 1000, GID: 1000}
		p.Capabilities = &specs.LinuxCapabilities{Bounding: p.Capabilities.Bounding}
		p.NoNewPrivileges = noNewPrivs
	}).finish()
}

func TestSetuidProgramsWorkUnlessNoNewPrivilegesIsSet(t *testing.T) {
	aloneAndInAPod(t, "setuid = true", func(t *testing.T, h *host, placement oci.SpecOpts) {
		c := h.startWithSetuidProbe(placement, oci.WithNewPrivileges)
		assert.Equal(t, result{stdout: "0\n"}, c.execAsUser("/setuid show euid", false))
		assert.Equal(t, result{stdout: "1000\n"}, c.execAsUser("/setuid show euid", true))

		c = h.startWithSetuidProbe(placement, oci.WithNoNewPrivileges)
		assert.Equal(t, result{stdout: "1000\n"}, c.execAsUser("/setuid show euid", false))
	})
}

func TestSetuidProgramsStayOffInAHostMountThatIsNosuid(t *testing.T) {
	onEachBackend(t, "setuid = true", func(t *testing.T, h *host) {
		dir := t.TempDir()
		mountForTest(t, "tmpfs", dir, "tmpfs", syscall.MS_NOSUID, "")
		c := h.startWithSetuidProbe(oci.WithNewPrivileges, bind(dir, "/work"))
		require.Zero(t, c.exec("cp /probe /work/setuid; chmod 4755 /work/setuid").code)
		assert.Equal(t, result{stdout: "1000\n"}, c.execAsUser("/work/setuid show euid", false))
	})
}

func TestSetuidProgramsStayOffOnGVisorUnlessAskedFor(t *testing.T) {
	needBackend(t, "gvisor")
	notUnderEmulation(t, sameOnEveryHost)
	for name, settings := range map[string]string{
		"by default":           "",
		"under generated-code": "setuid = true\ntraits = ['generated-code']",
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", settings)
			c := h.startWithSetuidProbe(oci.WithNewPrivileges)
			assert.Equal(t, result{stdout: "1000\n"}, c.execAsUser("/setuid show euid", false))
		})
	}
}

func TestFileCapabilitiesWorkOnGVisorUnlessNoNewPrivilegesIsSet(t *testing.T) {
	needBackend(t, "gvisor")
	notUnderEmulation(t, sameOnEveryHost)
	program := writeFile(t, t.TempDir()+"/capable", readFile(toolsDir+"/probe"))
	require.NoError(t, os.Chmod(program, 0o755))
	// This is struct vfs_cap_data for cap_net_bind_service=ep.
	const revision2, effective = 0x02000000, 1
	data := must(binary.Append(nil, binary.LittleEndian, [5]uint32{revision2 | effective, 1 << unix.CAP_NET_BIND_SERVICE}))
	require.NoError(t, unix.Setxattr(program, "security.capability", data, 0))

	h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", "setuid = true")
	c := h.startIdle(bind(program, "/capable", "ro"), oci.WithNewPrivileges)
	assert.Equal(t, result{stdout: "true\n"}, c.execAsUser("/capable show capability", false))
	assert.Equal(t, result{stdout: "false\n"}, c.execAsUser("/capable show capability", true))
}

// This holds docs/isolation.md to what runc and gVisor do.
func TestASetuidFileInAHostMountWorksOnTheHostUnlessThatIsNosuid(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	builtInBackendsOnly(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		if h.backend == "firecracker" {
			t.Skip("its file server drops the bits, which has a test of its own")
		}
		dir, nosuid := t.TempDir(), t.TempDir()
		shell(t, "mount --bind -o nosuid "+nosuid+" "+nosuid)
		t.Cleanup(func() { _ = unix.Unmount(nosuid, unix.MNT_DETACH) })
		const script = "for dir in /plain /nosuid; do cp /probe $dir; chmod 4755 $dir/probe; done"
		require.Equal(t, result{}, h.run(script, withProbe(h, "/probe"), bind(dir, "/plain"), bind(nosuid, "/nosuid")))

		for dir, euid := range map[string]string{dir: "0\n", nosuid: "1000\n"} {
			// The test's directories are root's alone, so the user gets the file as a descriptor.
			program := must(os.Open(dir + "/probe"))
			cmd := exec.CommandContext(t.Context(), "/proc/self/fd/3", "show", "euid")
			cmd.ExtraFiles = []*os.File{program}
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1000, Gid: 1000}}
			assert.Equal(t, euid, string(must(cmd.Output())))
			require.NoError(t, program.Close())
		}
	})
}
