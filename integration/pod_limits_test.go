package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// withCgroupMount adds the mount that CRI gives every container.
var withCgroupMount = oci.WithMounts([]specs.Mount{
	{Type: "cgroup", Source: "cgroup", Destination: "/sys/fs/cgroup", Options: []string{"ro"}},
})

// makePodCgroup makes a cgroup of 256 MiB and 1.5 CPUs, as the kubelet does for a pod. path is below a hierarchy's root.
func makePodCgroup(t *testing.T, path string) {
	t.Cleanup(func() {
		shell(t, "for dir in /sys/fs/cgroup"+path+" /sys/fs/cgroup/*"+path+"; do [ ! -d $dir ] || rmdir $dir; done")
	})
	if !cgroupV2() {
		writeFile(t, "/sys/fs/cgroup/memory"+path+"/memory.limit_in_bytes", fmt.Sprint(256*mib))
		writeFile(t, "/sys/fs/cgroup/cpu"+path+"/cpu.cfs_quota_us", "150000")
		return
	}
	shell(t, "mkdir -p /sys/fs/cgroup"+path)
	for _, parent := range []string{"", cgroupRoot} {
		writeFile(t, "/sys/fs/cgroup"+parent+"/cgroup.subtree_control", "+memory +cpu +pids")
	}
	writeFile(t, "/sys/fs/cgroup"+path+"/memory.max", fmt.Sprint(256*mib))
	writeFile(t, "/sys/fs/cgroup"+path+"/cpu.max", "150000")
}

// requirePodLimits starts a gVisor pod in the cgroup at path, which has 256 MiB and 1.5 CPUs. cgroupsPath gives the
// spec's name for a container's cgroup. It returns the limits of the sandbox's own cgroup, and the options of a member.
func requirePodLimits(t *testing.T, h *host, path string, cgroupsPath func(id string) string) (kernelLimits, oci.SpecOpts) {
	id := newID()
	pause := h.newContainer(id, "exec sleep 1000", podAnnotations("sandbox", id), oci.WithCgroup(cgroupsPath(id))).start(nil)
	var dirs []string
	for _, controller := range []string{"memory", "cpu"} {
		hierarchy, cgroup := cgroupOfProcess(t, int(pause.Pid()), controller)
		_, name, inPodCgroup := strings.Cut(cgroup, path+"/")
		require.True(t, inPodCgroup, "the sandbox is in %s", cgroup)
		dirs = append(dirs, filepath.Join(hierarchy, path, name))
	}

	member := oci.Compose(inPod(pause), withCgroupMount, editSpec(func(s *specs.Spec) {
		s.Linux.CgroupsPath = cgroupsPath(filepath.Base(s.Linux.CgroupsPath))
	}))
	const showLimits = "awk '/MemTotal/ {print $2}' /proc/meminfo; cd /sys/fs/cgroup; " +
		"cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
	assert.Equal(t, result{stdout: "262144\n268435456\n150000\n"}, h.run(showLimits, member))
	return limitsIn(dirs...), member
}

func TestAGVisorPodSeesAndKeepsToItsLimits(t *testing.T) {
	needBackend(t, "gvisor")
	start := func(t *testing.T, profile string) (*host, kernelLimits, oci.SpecOpts) {
		h := newHost(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", profile)
		path := cgroupRoot + "/pod" + newID()
		makePodCgroup(t, path)
		own, member := requirePodLimits(t, h, path, func(id string) string { return path + "/" + id })
		return h, own, member
	}

	t.Run("with no limit in the profile", func(t *testing.T) {
		h, own, member := start(t, "")
		assertResizable(t, own)
		if !testing.Short() { // Filling that much memory takes minutes under emulation.
			assert.Equal(t, 137, h.newContainer(newID(), memoryHog, member).start(nil).wait())
		}
	})
	t.Run("with higher limits in the profile", func(t *testing.T) {
		_, own, _ := start(t, "limits = { memory = '1GiB', cpus = 2 }")
		assert.EqualValues(t, 1024*mib, own.memory)
		assert.Positive(t, own.quota)
	})
	t.Run("with the systemd driver on cgroup v1", func(t *testing.T) {
		if cgroupV2() {
			t.Skip("on cgroup v2 that driver needs systemd, as in TestAGVisorPodHasItsLimitsUnderTheSystemdDriver")
		}
		slice := strings.ReplaceAll(cgroupRoot[1:], "-", "_") + ".slice"
		makePodCgroup(t, "/"+slice)
		h := newHost(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", "limits.pids = 400")
		own, member := requirePodLimits(t, h, "/"+slice, func(id string) string { return slice + ":cri-containerd:" + id })
		assertResizable(t, own)
		assert.Equal(t, 137, h.newContainer(newID(), memoryHog, member).start(nil).wait())
	})
}

// assertResizable checks that a sandbox's own cgroup has no limit that would outlast a rise of its pod's.
func assertResizable(t *testing.T, own kernelLimits) {
	assert.NotEqualValues(t, 256*mib, own.memory)
	assert.LessOrEqual(t, own.quota, int64(0))
}

func TestAGVisorPodHasItsLimitsUnderTheSystemdDriver(t *testing.T) {
	needSystemd(t)
	needBackend(t, "gvisor")
	shell(t, "systemctl start pod.slice; systemctl set-property --runtime pod.slice MemoryMax=256M CPUQuota=150%")
	t.Cleanup(func() { shell(t, "systemctl stop pod.slice") })
	h := newHost(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", "")
	own, _ := requirePodLimits(t, h, "/pod.slice", func(id string) string { return "pod.slice:cri-containerd:" + id })
	assertResizable(t, own)
}

func TestAContainersOwnLimitIsEnforcedOrFlagged(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		pause := h.startPod()
		c := h.newContainer(newID(), "dd if=/dev/zero of=/dev/null bs=48M count=1", inPod(pause), withMemory(24*mib))
		code := c.start(nil).wait()
		changes := strings.Join(h.auditEvents(c.ID(), "admit")[0].Changes, "\n")
		if h.backend == "gvisor" {
			assert.Zero(t, code)
			assert.Contains(t, changes, "did not enforce this container's own limit on memory")
		} else {
			assert.Equal(t, 137, code)
			assert.NotContains(t, changes, "did not enforce")
		}
	})
}
