package integration

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const vmSnapshots = "/var/cache/bulkhead/snapshots"

func TestVMTrialOnAFullRunIsNeitherASuccessNorRemembered(t *testing.T) {
	needBackend(t, "firecracker")
	const trials = "/run/bulkhead/.fc"
	require.NoError(t, os.MkdirAll(trials, 0o711))
	require.NoError(t, syscall.Mount("tmpfs", trials, "tmpfs", 0, "size=64m"))
	t.Cleanup(func() { assert.NoError(t, syscall.Unmount(trials, syscall.MNT_DETACH)) })
	h := vmHost(t, "")
	shell(t, "fallocate -l 64M "+trials+"/filler")

	for range 2 {
		assert.Contains(t, h.requireCreateRefused("backend.none"), "free 32 MiB for "+trials)
	}
	require.NoError(t, os.Remove(trials+"/filler"))
	assert.NoError(t, h.newContainer(newID(), "true").create(nil))
}

// isRestored reports whether the container's VM maps a snapshot's memory.
func (c *container) isRestored() bool {
	return strings.Contains(readFile(fmt.Sprintf("/proc/%d/maps", c.Pid())), "/snapshots/0/memory")
}

func TestVMKilledWhileStartingLeavesTheSnapshotToOthers(t *testing.T) {
	h := vmHost(t, "")
	h.run("true")
	labels := must(filepath.Glob(vmSnapshots + "/*/0/label.json"))
	require.NotEmpty(t, labels)

	for name, kill := range map[string]func(*container){
		"by its client": func(c *container) { c.signal(syscall.SIGKILL) },
		"by the host":   func(c *container) { require.NoError(t, syscall.Kill(int(c.Pid()), syscall.SIGKILL)) },
	} {
		c := h.newContainer(newID(), runForever)
		require.NoError(t, c.create(nil))
		jail := fmt.Sprintf("/proc/%d/root/", c.Pid())
		exists := func(file string) func() bool {
			return func() bool {
				_, err := os.Stat(jail + file)
				return err == nil
			}
		}
		// A stopped Firecracker holds Start at the loading of the snapshot, which follows the making of the disk.
		eventually(t, "Firecracker's socket", exists("api.sock"))
		require.NoError(t, syscall.Kill(int(c.Pid()), syscall.SIGSTOP))
		started := make(chan error, 1)
		go func() { started <- c.Start(h.ctx) }()
		eventually(t, "the disk", exists("disk"))
		kill(c)
		require.Error(t, <-started, name)
		assert.Equal(t, 137, c.wait(), name)
		for _, label := range labels {
			require.FileExists(t, label, "killed %s", name)
		}
	}
	assert.True(t, h.startIdle().isRestored())
}

func TestVMSnapshotThatFirecrackerCannotLoadIsDiscarded(t *testing.T) {
	require.NoError(t, os.RemoveAll(vmSnapshots))
	h := vmHost(t, "")
	h.run("true")
	saved := must(filepath.Glob(vmSnapshots + "/*/0"))
	require.Len(t, saved, 1)
	// The label vouches for the state's content, so only Firecracker's own user finds that it cannot read it.
	require.NoError(t, os.Chmod(saved[0]+"/state", 0o400))
	c := h.newContainer(newID(), "true")
	require.NoError(t, c.create(nil))
	require.ErrorContains(t, c.Start(h.ctx), "the VM did not boot")
	c.wait()
	assert.NoFileExists(t, saved[0]+"/label.json")
}

func TestVMSnapshotsStayWithinTheirBytes(t *testing.T) {
	h := vmHost(t, "")
	require.NoError(t, os.RemoveAll(vmSnapshots))
	other := vmSnapshots + "/other"
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(other)) })
	shell(t, "mkdir -p "+other+"/0; fallocate -l 4G "+other+"/0/memory")

	assert.Equal(t, result{stdout: "ran\n"}, h.run("echo ran"))
	require.Equal(t, []string{other + "/0/memory"}, must(filepath.Glob(vmSnapshots+"/*/0/memory")), "the cache is full")

	require.NoError(t, os.Chtimes(other, time.Time{}, time.Now().Add(-2*time.Hour)))
	h.run("true")
	assert.NoDirExists(t, other)
	assert.Len(t, must(filepath.Glob(vmSnapshots+"/*/0/label.json")), 1)
}

// guestAnswers reports whether the guest's kernel, at the address that newNetns gives it, resets a connection.
func guestAnswers() bool {
	_, err := net.DialTimeout("tcp", "192.0.2.2:9", 3*time.Second)
	return errors.Is(err, syscall.ECONNREFUSED)
}

// awaitGuestOffline waits for a guest to leave the network while its container has yet to stop.
func (c *container) awaitGuestOffline(ns netns) {
	c.host.Helper()
	eventually(c.host, "the guest's TAP device to go down", func() bool {
		require.EqualValues(c.host, "running", c.status(), "the guest kept its network to the end")
		return !strings.Contains(ns.run("ip link show up"), "bulkhead0")
	})
	assert.False(c.host, guestAnswers())
}

func TestVMKilledWithALargeLayerLosesItsNetworkAndNoFile(t *testing.T) {
	h := vmHost(t, "")
	ns := newNetns(t)
	const files = 600
	c := h.newContainer(newID(), fmt.Sprintf(`mkdir /made; cd /made; dd if=/dev/zero of=large bs=1M count=32 2>/dev/null
		for i in $(seq %d); do echo $i >$i; done; echo ready; exec sleep 1000`, files), ns.spec()).start(nil)
	c.awaitOutput("ready")
	eventually(t, "the guest to answer", guestAnswers)

	c.signal(syscall.SIGKILL)
	c.awaitGuestOffline(ns)
	eventuallyWithin(t, 3*waitTimeout, "the write-back", func() bool { return c.status() == "stopped" })
	assert.Empty(t, h.exitRecord(c.ID()).Reason)
	made := c.bundle() + "/rootfs/made/"
	assert.Len(t, dirNames(t, made), files+1)
	assert.Equal(t, fmt.Sprintln(files), readFile(made+fmt.Sprint(files)))
	assert.Len(t, readFile(made+"large"), 32*mib)
}

// stallingGuest runs beside the agent. It puts a FUSE mount that never answers in the container's layer, so that the
// write-back never ends, and keeps the file server busy by appending to a file in the container's only bind mount.
const stallingGuest = `#!/busybox sh
/busybox mount -t devtmpfs dev /dev
/busybox mount -t proc proc /mock
(
	until [ -e /mock/1/root/run/c1/2/go ]; do /busybox sleep 1; done
	exec /busybox chroot /mock/1/root /busybox sh -c '
		/busybox mkdir /run/layers/c1/upper/stuck
		exec 3<>/dev/fuse
		/busybox mount -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 stuck /run/layers/c1/upper/stuck
		while :; do echo busy >>/run/c1/2/beats; /busybox usleep 300000; done 2>/dev/null'
) &
exec /bin/agent
`

// daemonWithGuestInit starts a containerd whose VMs run a busybox script as init.
func daemonWithGuestInit(t *testing.T, init string) *daemon {
	bin, extra := t.TempDir(), t.TempDir()
	require.NoError(t, os.Chmod(writeFile(t, extra+"/init", init), 0o755))
	// The kernel unpacks archives that follow one another in an initrd, and later files replace earlier ones.
	shell(t, fmt.Sprintf(`cp -r %[1]s/bulkhead-* %[1]s/containerd-shim-bulkhead-v1 %[1]s/guest %[2]s
		cd %[3]s; mkdir mock; cp "$(command -v busybox)" busybox
		find init mock busybox | busybox cpio -o -H newc -R 0:0 >>%[2]s/guest/initrd`, binDir, bin, extra))
	return ownDaemon(t, daemonWithPath(bin))
}

func TestVMThatReportsAnExitAndStaysBusyIsCutOffAndKilled(t *testing.T) {
	needBackend(t, "firecracker")
	d := daemonWithGuestInit(t, stallingGuest)
	h := newHost(t, d, "default").withProfile("firecracker", "[backends.firecracker]\nsnapshots = false")
	ns, work := newNetns(t), t.TempDir()
	c := h.newContainer(newID(), "echo ready; until [ -e /work/exit ]; do sleep 1; done; exit 3", ns.spec(),
		bind(work, "/work"))
	c.start(nil).awaitOutput("ready")
	vmm := must(os.FindProcess(int(c.Pid())))
	t.Cleanup(func() { _ = vmm.Kill() }) // The shim may fail to.
	writeFile(t, work+"/go", "")
	eventually(t, "the guest to be busy", func() bool { return readFile(work+"/beats") != "" })
	eventually(t, "the guest to answer", guestAnswers)

	writeFile(t, work+"/exit", "")
	c.awaitGuestOffline(ns)
	c.signal(syscall.SIGKILL, containerd.WithKillAll)
	assert.Equal(t, 3, c.wait())
	assert.Equal(t, "its files were not all saved", h.exitRecord(c.ID()).Reason)
}
