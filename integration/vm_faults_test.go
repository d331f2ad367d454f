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
	n := vmNode(t, "")
	shell(t, "fallocate -l 64M "+trials+"/filler")

	for range 2 {
		assert.Contains(t, n.refusal("backend.none"), "free 32 MiB for "+trials)
	}
	require.NoError(t, os.Remove(trials+"/filler"))
	assert.NoError(t, n.define(newID(), "true").create(nil))
}

// isRestored reports whether the container's VM maps a snapshot's memory.
func (b *box) isRestored() bool {
	return strings.Contains(read(fmt.Sprintf("/proc/%d/maps", b.Pid())), "/snapshots/0/memory")
}

func TestVMKilledWhileStartingLeavesTheSnapshotToOthers(t *testing.T) {
	n := vmNode(t, "")
	n.run("true")
	labels := must(filepath.Glob(vmSnapshots + "/*/0/label.json"))
	require.NotEmpty(t, labels)

	for name, kill := range map[string]func(*box){
		"by its client": func(b *box) { b.signal(syscall.SIGKILL) },
		"by the host":   func(b *box) { require.NoError(t, syscall.Kill(int(b.Pid()), syscall.SIGKILL)) },
	} {
		b := n.define(newID(), forever)
		require.NoError(t, b.create(nil))
		jail := fmt.Sprintf("/proc/%d/root/", b.Pid())
		exists := func(file string) func() bool {
			return func() bool {
				_, err := os.Stat(jail + file)
				return err == nil
			}
		}
		// A stopped Firecracker holds Start at the loading of the snapshot, which follows the making of the disk.
		eventually(t, "Firecracker's socket", exists("api.sock"))
		require.NoError(t, syscall.Kill(int(b.Pid()), syscall.SIGSTOP))
		started := make(chan error, 1)
		go func() { started <- b.Start(n.ctx) }()
		eventually(t, "the disk", exists("disk"))
		kill(b)
		require.Error(t, <-started, name)
		assert.Equal(t, 137, b.wait(), name)
		for _, label := range labels {
			require.FileExists(t, label, "killed %s", name)
		}
	}
	assert.True(t, n.serve().isRestored())
}

func TestVMSnapshotThatFirecrackerCannotLoadIsDiscarded(t *testing.T) {
	require.NoError(t, os.RemoveAll(vmSnapshots))
	n := vmNode(t, "")
	n.run("true")
	saved := must(filepath.Glob(vmSnapshots + "/*/0"))
	require.Len(t, saved, 1)
	// The label vouches for the state's content, so only Firecracker's own user finds that it cannot read it.
	require.NoError(t, os.Chmod(saved[0]+"/state", 0o400))
	b := n.define(newID(), "true")
	require.NoError(t, b.create(nil))
	require.ErrorContains(t, b.Start(n.ctx), "the VM did not boot")
	b.wait()
	assert.NoFileExists(t, saved[0]+"/label.json")
}

func TestVMSnapshotsStayWithinTheirBytes(t *testing.T) {
	n := vmNode(t, "")
	require.NoError(t, os.RemoveAll(vmSnapshots))
	other := vmSnapshots + "/other"
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(other)) })
	shell(t, "mkdir -p "+other+"/0; fallocate -l 4G "+other+"/0/memory")

	assert.Equal(t, result{stdout: "ran\n"}, n.run("echo ran"))
	require.Equal(t, []string{other + "/0/memory"}, must(filepath.Glob(vmSnapshots+"/*/0/memory")), "the cache is full")

	require.NoError(t, os.Chtimes(other, time.Time{}, time.Now().Add(-2*time.Hour)))
	n.run("true")
	assert.NoDirExists(t, other)
	assert.Len(t, must(filepath.Glob(vmSnapshots+"/*/0/label.json")), 1)
}

// guestAnswers reports whether the guest's kernel, at the address that makeNetwork gives it, resets a connection.
func guestAnswers() bool {
	_, err := net.DialTimeout("tcp", "192.0.2.2:9", 3*time.Second)
	return errors.Is(err, syscall.ECONNREFUSED)
}

// awaitGuestOffline waits for a guest to leave the network while its container has yet to stop.
func (b *box) awaitGuestOffline(n network) {
	b.n.Helper()
	eventually(b.n, "the guest's tap to go down", func() bool {
		require.EqualValues(b.n, "running", b.status(), "the guest kept its network to the end")
		return !strings.Contains(n.run("ip link show up"), "bulkhead0")
	})
	assert.False(b.n, guestAnswers())
}

func TestVMKilledWithALargeLayerLosesItsNetworkAndNoFile(t *testing.T) {
	n := vmNode(t, "")
	network := makeNetwork(t)
	const files = 600
	b := n.define(newID(), fmt.Sprintf(`mkdir /made; cd /made; dd if=/dev/zero of=large bs=1M count=32 2>/dev/null
		for i in $(seq %d); do echo $i >$i; done; echo ready; exec sleep 1000`, files), network.spec()).start(nil)
	b.await("ready")
	eventually(t, "the guest to answer", guestAnswers)

	b.signal(syscall.SIGKILL)
	b.awaitGuestOffline(network)
	within(t, 3*patience, "the write-back", func() bool { return b.status() == "stopped" })
	assert.Empty(t, n.exitRecord(b.ID()).Reason)
	made := b.bundle() + "/rootfs/made/"
	assert.Len(t, names(t, made), files+1)
	assert.Equal(t, fmt.Sprintln(files), read(made+fmt.Sprint(files)))
	assert.Len(t, read(made+"large"), 32*mib)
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
	require.NoError(t, os.Chmod(write(t, extra+"/init", init), 0o755))
	// The kernel unpacks archives that follow one another in an initrd, and later files replace earlier ones.
	shell(t, fmt.Sprintf(`cp -r %[1]s/bulkhead-* %[1]s/containerd-shim-bulkhead-v1 %[1]s/guest %[2]s
		cd %[3]s; mkdir mock; cp "$(command -v busybox)" busybox
		find init mock busybox | busybox cpio -o -H newc -R 0:0 >>%[2]s/guest/initrd`, binDir, bin, extra))
	return ownDaemon(t, &daemon{program: "containerd", env: []string{"PATH=" + bin + ":" + os.Getenv("PATH")}})
}

func TestVMThatReportsAnExitAndStaysBusyIsCutOffAndKilled(t *testing.T) {
	needBackend(t, "firecracker")
	d := daemonWithGuestInit(t, stallingGuest)
	n := newNode(t, d, "default").withProfile("firecracker", "[backends.firecracker]\nsnapshots = false")
	network, work := makeNetwork(t), t.TempDir()
	b := n.define(newID(), "echo ready; until [ -e /work/exit ]; do sleep 1; done; exit 3", network.spec(), bind(work, "/work"))
	b.start(nil).await("ready")
	vmm := must(os.FindProcess(int(b.Pid())))
	t.Cleanup(func() { _ = vmm.Kill() }) // in case the shim does not
	write(t, work+"/go", "")
	eventually(t, "the guest to be busy", func() bool { return read(work+"/beats") != "" })
	eventually(t, "the guest to answer", guestAnswers)

	write(t, work+"/exit", "")
	b.awaitGuestOffline(network)
	b.signal(syscall.SIGKILL, containerd.WithKillAll)
	assert.Equal(t, 3, b.wait())
	assert.Equal(t, "its files were not all saved", n.exitRecord(b.ID()).Reason)
}
