package integration

import (
	"fmt"
	"os"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func vmPodHost(t *testing.T) *host {
	needBackend(t, "firecracker")
	return newHost(t, sharedDaemon(t), "k8s.io").withProfile("firecracker", "")
}

// fileServers counts those of the container's VM.
func (c *container) fileServers() (count int) {
	for _, p := range must(c.task.Pids(c.host.ctx)) {
		if readFile(fmt.Sprintf("/proc/%d/comm", p.Pid)) == "bulkhead-files\n" {
			count++
		}
	}
	return count
}

func TestAVMSharesAHostDirectoryForAsLongAsAContainerMountsIt(t *testing.T) {
	h := vmPodHost(t)
	pod := startKubeletPod(t, h)
	dir := t.TempDir()

	reader := h.startIdle(pod.member, bind(dir, "/data", "ro"))
	assert.Equal(t, 2, pod.pause.fileServers(), "a read-only mount must not give the guest a writable volume")
	reader.remove()

	server := pod.serve(bind(dir, "/data"), "/data")
	assert.Equal(t, result{stdout: oneFilesystem + "\n"}, pod.run("/probe visit /other", bind(dir, "/other")))
	assert.Equal(t, 3, pod.pause.fileServers())
	server.remove()
	assert.Equal(t, 1, pod.pause.fileServers(), "the volume's server would keep the host's mount busy")

	// A container with a read-only submount must not get the volume of one without.
	h.startIdle(pod.member, bind(dir, "/data"))
	require.NoError(t, os.Mkdir(dir+"/covered", 0o755))
	shell(t, fmt.Sprintf("mount -o bind,ro %s/covered %[1]s/covered", dir))
	t.Cleanup(func() { shell(t, "umount "+dir+"/covered") })
	assert.Contains(t, pod.run("touch /data/covered/file", bind(dir, "/data")).stderr, "Read-only file system")
}

func TestAVMSharesAVolumeWhoseFirstMountIsASubPath(t *testing.T) {
	h := vmPodHost(t)
	pod := startKubeletPod(t, h)
	disk, memory, filled := pod.emptyDir("disk"), pod.memoryEmptyDir("memory"), pod.memoryEmptyDir("filled")
	writeFile(t, filled+"/file", "from the host\n")

	parts := oci.Compose(bind(pod.subPath(disk, "a/b"), "/disk"), bind(pod.subPath(memory, "a/b"), "/memory"))
	pod.serve(parts, "/disk", "/memory")
	assert.Equal(t, result{stdout: oneFilesystem + "\n" + oneFilesystem + "\nfrom the host\n"},
		pod.run("/probe visit /disk/a/b; /probe visit /memory/a/b; cat /filled/file",
			bind(disk, "/disk"), bind(memory, "/memory"), bind(filled, "/filled")))
}

func TestAVMHasRoomForAnUnlimitedAppBesideALimitedSidecar(t *testing.T) {
	h := vmPodHost(t)
	sidecarsSum := annotate("io.kubernetes.cri.sandbox-memory", fmt.Sprint(64*mib))
	const allocate = "dd if=/dev/zero of=/dev/null bs=200M count=1"

	pause := h.startPod(sidecarsSum)
	app := h.startIdle(inPod(pause))
	assert.Equal(t, 137, h.run("exec "+allocate, inPod(pause), withMemory(64*mib)).code)
	assert.Zero(t, app.exec(allocate).code)

	// The kubelet limits the pod's cgroup if every container has a limit.
	podCgroup := existingCgroup(t)
	memoryDir := cgroupDirs(podCgroup)[0]
	limitFile := memoryDir + "/memory.limit_in_bytes"
	if cgroupV2() {
		limitFile = memoryDir + "/memory.max"
	}
	writeFile(t, limitFile, fmt.Sprint(384*mib))
	limited := h.startPod(sidecarsSum, oci.WithCgroup(cgroupRoot+"/"+podCgroup+"/"+newID()))
	var guestKiB int
	must(fmt.Sscanf(limited.exec("cat /proc/meminfo").stdout, "MemTotal: %d", &guestKiB))
	assert.Less(t, guestKiB, 256<<10)
	limited.remove()
	for _, dir := range cgroupDirs(podCgroup) {
		require.NoError(t, os.Remove(dir))
	}
}
