package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func vmNode(t *testing.T, extra string) *node {
	needBackend(t, "firecracker")
	return newNode(t, sharedDaemon(t), "default").withProfile("firecracker", extra)
}

// hostProcess returns the PID of the container's process on the node that has the given name.
func (b *box) hostProcess(name string) int {
	pids, err := b.task.Pids(b.n.ctx)
	require.NoError(b.n, err)
	for _, p := range pids {
		if read(fmt.Sprintf("/proc/%d/comm", p.Pid)) == name+"\n" {
			return int(p.Pid)
		}
	}
	require.FailNow(b.n, "no process "+name)
	return 0
}

func names(t *testing.T, dir string) (list []string) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		list = append(list, entry.Name())
	}
	return list
}

func TestRegulatedDataGetsAJailedKernelOfItsOwn(t *testing.T) {
	needBackend(t, "firecracker")
	n := newNode(t, sharedDaemon(t), "default") // with the built-in policy
	b := n.serve(annotate("io.bulkhead.traits", "regulated-data"))
	assert.Equal(t, "firecracker", n.records(b.ID())[0].Backend)
	const bootID = "/proc/sys/kernel/random/boot_id"
	got := b.exec("cat " + bootID)
	require.Len(t, got.stdout, len(read(bootID)))
	assert.NotEqual(t, read(bootID), got.stdout)

	vmm := fmt.Sprint("/proc/", b.hostProcess("firecracker"))
	assert.Regexp(t, `Uid:\t[1-9]\d{9}\t(?s:.*)CapEff:\t0+\n(?s:.*)Seccomp:\t2`, read(vmm+"/status"))
	assert.Contains(t, read(vmm+"/cgroup"), cgroupRoot+"/"+b.ID())
	assert.ElementsMatch(t, []string{"api.sock", "dev", "disk", "firecracker", "firecracker.pid", "initrd", "run", "snapshots", "v.sock", "vmlinux"}, names(t, vmm+"/root"))

	files := fmt.Sprint("/proc/", b.hostProcess("bulkhead-files"))
	assert.Regexp(t, `CapEff:\t000000008000001b\n(?s:.*)NoNewPrivs:\t1`, read(files+"/status"))
	for _, name := range names(t, files+"/root") {
		_, err := strconv.Atoi(name)
		assert.NoError(t, err, "the file server's root has its descriptors alone")
	}
	require.ErrorContains(t, b.task.Update(n.ctx, containerd.WithResources(memory(4096*mib))), "cannot grow")
}

func TestClonesOfASnapshotShareNoRandomnessAndADamagedOneIsReplaced(t *testing.T) {
	n := vmNode(t, "")
	var seen []string
	// run returns the snapshot's memory file that the VM maps, if any.
	run := func() string {
		b := n.define(newID(), "head -c 16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id; date +%s; "+forever).start(nil)
		defer b.remove()
		began := time.Now().Unix()
		b.await("ready")
		lines := strings.Split(b.stdout.String(), "\n")
		assert.InDelta(t, began, must(strconv.Atoi(lines[2])), 10)
		for _, line := range lines[:2] {
			assert.NotContains(t, seen, line)
			seen = append(seen, line)
		}
		return regexp.MustCompile(`/snapshots/0/memory`).FindString(read(fmt.Sprintf("/proc/%d/maps", b.Pid())))
	}
	run()
	require.NotEmpty(t, run())
	for _, memory := range must(filepath.Glob("/var/cache/bulkhead/snapshots/*/0/memory")) {
		require.NoError(t, os.Truncate(memory, mib))
	}
	assert.Empty(t, run(), "it boots cold")
	assert.NotEmpty(t, run())
}

func TestVMsInARowLeaveNothing(t *testing.T) {
	n := vmNode(t, "")
	for i := range 30 {
		require.Equal(t, result{stdout: fmt.Sprintln(i), code: i}, n.run(fmt.Sprintf("echo %d; exit %[1]d", i)))
	}
}

func TestAKilledPartOfAVMIsAnExitThatLeavesNothing(t *testing.T) {
	for _, part := range []string{"firecracker", "bulkhead-files", "shim"} {
		t.Run(part, func(t *testing.T) {
			n := vmNode(t, "")
			network := makeNetwork(t)
			work := t.TempDir()
			kept := write(t, filepath.Join(work, "file"), "kept")
			b := n.serve(network.spec(), bind(work, "/work"))
			require.Contains(t, network.run("ip link"), "bulkhead0")
			if part == "shim" {
				b.killShim()
			} else {
				require.NoError(t, syscall.Kill(b.hostProcess(part), syscall.SIGKILL))
				assert.Equal(t, 137, b.finish().code)
			}
			assert.Equal(t, 137, *n.exitRecord(b.ID()).ExitCode)
			assert.NotContains(t, network.run("ip link"), "bulkhead0")
			assert.NotContains(t, network.run("tc qdisc"), "ingress")
			assert.Equal(t, "kept", read(kept))
		})
	}
}

func TestASilentGuestBlocksNeitherKillNorDelete(t *testing.T) {
	b := vmNode(t, "").serve()
	require.NoError(t, syscall.Kill(b.hostProcess("firecracker"), syscall.SIGSTOP))
	b.signal(syscall.SIGKILL)
	assert.Equal(t, 137, b.finish().code)
}

func TestWhatCannotCrossIntoAVMIsRefusedByName(t *testing.T) {
	n := vmNode(t, "")
	for name, mode := range map[string]uint32{"socket": syscall.S_IFSOCK, "fifo": syscall.S_IFIFO} {
		path := filepath.Join(t.TempDir(), name)
		require.NoError(t, syscall.Mknod(path, mode|0o600, 0))
		assert.Contains(t, n.refusal("backend.none", bind(path, "/data")), path)
	}
}

func TestANodeThatCannotBootSaysWhyAndTriesOnce(t *testing.T) {
	dir := t.TempDir()
	script(t, dir+"/jailer", "echo tried >>"+dir+"/tries; echo no such luck; exit 3")
	n := vmNode(t, fmt.Sprintf("[backends.firecracker]\npath = %q", script(t, dir+"/firecracker", "")))
	for range 3 {
		assert.Contains(t, n.refusal("backend.none"), "exited with status 3, and the console ends with: no such luck")
	}
	assert.Equal(t, 1, strings.Count(read(dir+"/tries"), "tried"))
}
