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

func vmHost(t *testing.T, extra string) *host {
	needBackend(t, "firecracker")
	return newHost(t, sharedDaemon(t), "default").withProfile("firecracker", extra)
}

// hostProcess returns the PID of the container's process on the host that has the given name.
func (c *container) hostProcess(name string) int {
	pids, err := c.task.Pids(c.host.ctx)
	require.NoError(c.host, err)
	for _, p := range pids {
		if readFile(fmt.Sprintf("/proc/%d/comm", p.Pid)) == name+"\n" {
			return int(p.Pid)
		}
	}
	require.FailNow(c.host, "no process "+name)
	return 0
}

func TestRegulatedDataGetsAJailedKernelOfItsOwn(t *testing.T) {
	needBackend(t, "firecracker")
	h := newHost(t, sharedDaemon(t), "default") // It has the built-in policy.
	c := h.startIdle(annotate("io.bulkhead.traits", "regulated-data"))
	assert.Equal(t, "firecracker", h.auditRecords(c.ID())[0].Backend)
	const bootID = "/proc/sys/kernel/random/boot_id"
	got := c.exec("cat " + bootID)
	require.Len(t, got.stdout, len(readFile(bootID)))
	assert.NotEqual(t, readFile(bootID), got.stdout)

	vmm := fmt.Sprint("/proc/", c.hostProcess("firecracker"))
	assert.Regexp(t, `Uid:\t[1-9]\d{9}\t(?s:.*)CapEff:\t0+\n(?s:.*)Seccomp:\t2`, readFile(vmm+"/status"))
	assert.Contains(t, readFile(vmm+"/cgroup"), cgroupRoot+"/"+c.ID())
	assert.ElementsMatch(t, []string{
		"api.sock", "dev", "disk", "firecracker", "firecracker.pid", "initrd", "run", "snapshots", "v.sock", "vmlinux",
	}, dirNames(t, vmm+"/root"))

	files := fmt.Sprint("/proc/", c.hostProcess("bulkhead-files"))
	assert.Regexp(t, `CapEff:\t000000008000001b\n(?s:.*)NoNewPrivs:\t1`, readFile(files+"/status"))
	assert.Equal(t, []string{"fd"}, dirNames(t, files+"/root"))
	for _, name := range dirNames(t, files+"/root/fd") {
		_, err := strconv.Atoi(name)
		assert.NoError(t, err, "the file server's root has its descriptors alone")
	}
	require.ErrorContains(t, c.task.Update(h.ctx, containerd.WithResources(memoryResources(4096*mib))), "cannot grow")
}

func TestClonesOfASnapshotShareNoRandomnessAndADamagedOneIsReplaced(t *testing.T) {
	h := vmHost(t, "")
	var seen []string
	// run returns the snapshot's memory file that the VM maps, if any.
	run := func() string {
		c := h.newContainer(newID(),
			"head -c 16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id; date +%s; "+runForever).start(nil)
		defer c.remove()
		began := time.Now().Unix()
		c.awaitOutput("ready")
		lines := strings.Split(c.stdout.String(), "\n")
		assert.InDelta(t, began, must(strconv.Atoi(lines[2])), 10)
		for _, line := range lines[:2] {
			assert.NotContains(t, seen, line)
			seen = append(seen, line)
		}
		return regexp.MustCompile(`/snapshots/0/memory`).FindString(readFile(fmt.Sprintf("/proc/%d/maps", c.Pid())))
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
	queueFirst(t)
	h := vmHost(t, "")
	for i := range 30 {
		require.Equal(t, result{stdout: fmt.Sprintln(i), code: i}, h.run(fmt.Sprintf("echo %d; exit %[1]d", i)))
	}
}

func TestAKilledPartOfAVMIsAnExitThatLeavesNothing(t *testing.T) {
	for _, part := range []string{"firecracker", "bulkhead-files", "shim"} {
		t.Run(part, func(t *testing.T) {
			h := vmHost(t, "")
			ns := newNetns(t)
			work := t.TempDir()
			kept := writeFile(t, filepath.Join(work, "file"), "kept")
			c := h.startIdle(ns.spec(), bind(work, "/work"))
			require.Contains(t, ns.run("ip link"), "bulkhead0")
			if part == "shim" {
				c.killShim()
			} else {
				require.NoError(t, syscall.Kill(c.hostProcess(part), syscall.SIGKILL))
				assert.Equal(t, 137, c.finish().code)
			}
			assert.Equal(t, 137, *h.exitRecord(c.ID()).ExitCode)
			assert.NotContains(t, ns.run("ip link"), "bulkhead0")
			assert.NotContains(t, ns.run("tc qdisc"), "ingress")
			assert.Equal(t, "kept", readFile(kept))
		})
	}
}

func TestAnUnresponsiveGuestBlocksNeitherKillNorDelete(t *testing.T) {
	c := vmHost(t, "").startIdle()
	require.NoError(t, syscall.Kill(c.hostProcess("firecracker"), syscall.SIGSTOP))
	c.signal(syscall.SIGKILL)
	assert.Equal(t, 137, c.finish().code)
}

func TestSocketsAndFIFOsCannotBeMountedIntoAVM(t *testing.T) {
	h := vmHost(t, "")
	for name, mode := range map[string]uint32{"socket": syscall.S_IFSOCK, "fifo": syscall.S_IFIFO} {
		path := filepath.Join(t.TempDir(), name)
		require.NoError(t, syscall.Mknod(path, mode|0o600, 0))
		assert.Contains(t, h.requireCreateRefused("backend.none", bind(path, "/data")), path)
	}
}

func TestAHostThatCannotBootSaysWhyAndTriesOnce(t *testing.T) {
	dir := t.TempDir()
	writeScript(t, dir+"/jailer", "echo tried >>"+dir+"/tries; echo no such luck; exit 3")
	h := vmHost(t, fmt.Sprintf("[backends.firecracker]\npath = %q", writeScript(t, dir+"/firecracker", "")))
	for range 3 {
		assert.Contains(t, h.requireCreateRefused("backend.none"),
			"exited with status 3, and the console ends with: no such luck")
	}
	assert.Equal(t, 1, strings.Count(readFile(dir+"/tries"), "tried"))
}

func TestAFileInTmpCanBeLargerThanAVMsMemoryLimit(t *testing.T) {
	got := vmHost(t, "rootfs = 'ephemeral'").
		run("dd if=/dev/zero of=/tmp/large bs=1M count=100 2>/dev/null; stat -c %s /tmp/large", withMemory(64*mib))
	assert.Equal(t, result{stdout: fmt.Sprintln(100 * mib)}, got)
}
