package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startBystander starts a process with a network namespace of its own, and returns its PID and a function that ends it.
func startBystander(t *testing.T) (pid int, stop func()) {
	cmd := exec.Command("sleep", "1000")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	require.NoError(t, cmd.Start())
	stop = func() { killAndWait(cmd) }
	t.Cleanup(stop)
	return cmd.Process.Pid, stop
}

// boundNetwork keeps a process's network namespace in a file, as CNI does.
func boundNetwork(t *testing.T, pid int) string {
	file := writeFile(t, filepath.Join(t.TempDir(), "netns"), "")
	require.NoError(t, syscall.Mount(fmt.Sprintf("/proc/%d/ns/net", pid), file, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { _ = syscall.Unmount(file, syscall.MNT_DETACH) })
	return file
}

func emptyNetwork(t *testing.T) string {
	pid, stop := startBystander(t)
	defer stop()
	return boundNetwork(t, pid)
}

func networkAt(path string) oci.SpecOpts {
	return oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: path})
}

func TestAnUnrelatedProcesssNamespaceIsRefusedByAnyPath(t *testing.T) {
	pid, _ := startBystander(t)
	link := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(fmt.Sprintf("/proc/%d/ns/net", pid), link))
	names := []string{
		fmt.Sprintf("//proc/%d/ns/net", pid), fmt.Sprintf("/run/../proc/%d/task/%[1]d/ns/net", pid), link,
		boundNetwork(t, pid),
	}
	onEachBackend(t, "", func(t *testing.T, h *host) {
		for _, name := range names {
			assert.ErrorContains(t, h.newContainer(newID(), "true", networkAt(name)).create(nil), "[namespace.join]", name)
		}
		h.requireCreateRefused("path.unresolved", networkAt(writeFile(t, t.TempDir()+"/file", "")))
	})
}

func TestANamespaceSwappedAfterItsCheckIsNotJoined(t *testing.T) {
	pid, _ := startBystander(t)
	empty := emptyNetwork(t)
	link := filepath.Join(t.TempDir(), "link")
	// A logger starts after admission, and before the backend joins anything.
	swap := writeScript(t, t.TempDir()+"/logger",
		fmt.Sprintf("ln -sfn /proc/%d/ns/net %s; exec 5>&-; cat <&3 >/dev/null", pid, link))
	onEachBackend(t, fmt.Sprintf("loggers.allow = [%q]", swap), func(t *testing.T, h *host) {
		_ = os.Remove(link)
		require.NoError(t, os.Symlink(empty, link))
		c := h.newContainer(newID(), "true", networkAt(link))
		require.NoError(t, c.create(cio.BinaryIO(swap, nil)))
		require.NotEqual(t, empty, must(os.Readlink(link)))
		assert.True(t, os.SameFile(must(os.Stat(empty)), must(os.Stat(fmt.Sprintf("/proc/%d/ns/net", c.Pid())))))
	})
}

func TestADamagedRecordAffectsOnlyItsOwnNamespaces(t *testing.T) {
	taken := emptyNetwork(t)
	free := emptyNetwork(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		damaged := h.newContainer(newID(), "true", networkAt(taken))
		require.NoError(t, damaged.create(nil))
		for _, dir := range []string{damaged.bundle(), "/run/bulkhead/default/" + damaged.ID()} {
			file := dir + "/bulkhead.json"
			defer writeFile(t, file, readFile(file))
			writeFile(t, file, "{")
		}
		assert.Equal(t, result{stdout: "ran\n"}, h.run("echo ran", networkAt(free)))
		h.requireCreateRefused("namespace.join", networkAt(taken))
	})
}

func withDevice(path string, major, minor int64) oci.SpecOpts {
	return editSpec(func(s *specs.Spec) {
		s.Linux.Devices = append(s.Linux.Devices, specs.LinuxDevice{Path: path, Type: "c", Major: major, Minor: minor})
		rule := specs.LinuxDeviceCgroup{Allow: true, Type: "c", Major: &major, Minor: &minor, Access: "rwm"}
		s.Linux.Resources.Devices = append(s.Linux.Resources.Devices, rule)
	})
}

func TestADevicesPathBringsInNoFileOfTheHost(t *testing.T) {
	ids := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 100000, Size: 65536}}
	users := oci.WithUserNamespace(ids, ids)
	canary := canaryDirectory(t) + "/file"
	// mknod fails on mqueue as it does in a user namespace.
	queues := oci.WithMounts([]specs.Mount{{Type: "mqueue", Source: "mqueue", Destination: filepath.Dir(canary)}})
	onEachBackend(t, "", func(t *testing.T, h *host) {
		for name, spec := range map[string]oci.SpecOpts{
			"a user namespace": oci.Compose(users, withDevice(canary, 1, 3)),
			"another device":   oci.Compose(users, withDevice("/dev/zero", 1, 3)),
			"mqueue":           oci.Compose(queues, withDevice(canary, 1, 3)),
		} {
			assert.ErrorContains(t, h.newContainer(newID(), "true", spec).create(nil), "[device.host]", name)
		}
		if h.usesHostKernel() {
			assert.Equal(t, result{}, h.run("cat "+canary, withDevice(canary, 1, 3)))
			assert.NoError(t,
				h.newContainer(newID(), "true", users, withDevice("/dev/null", 1, 3), rootForUsers(t, 100000)).create(nil))
		}
	})
}

// rootForUsers returns a root in which a user namespace's root can make mount points.
func rootForUsers(t *testing.T, id int) oci.SpecOpts {
	root := unpackedImage(t)
	require.NoError(t, os.Chown(root, id, id))
	return oci.WithRootFSPath(root)
}

func TestAGPUsNameOpensNoOtherDriver(t *testing.T) {
	dynamic := regexp.MustCompile(`(?m)^(2[45][0-9]) [^n]`).FindStringSubmatch(readFile("/proc/devices"))
	require.NotNil(t, dynamic, "every kernel has a driver with a dynamic major")
	major := int64(must(strconv.Atoi(dynamic[1])))
	onEachBackend(t, "gpu = true", func(_ *testing.T, h *host) {
		h.requireCreateRefused("device.host", withDevice("/dev/nvidia9", major, 0))
		h.requireCreateRefused("device.host", withDevice("/dev/nvidia-uvm", major, 0))
	})
}

// cgroupMadeByHand makes a cgroup in one hierarchy alone, and returns its directory.
func cgroupMadeByHand(t *testing.T, name string) string {
	dir := "/sys/fs/cgroup" + name
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err != nil {
		dir = "/sys/fs/cgroup/pids" + name
	}
	require.NoError(t, os.MkdirAll(dir, 0o755))
	t.Cleanup(func() { _ = os.Remove(dir) })
	return dir
}

func TestACgroupThatOthersUseIsRefused(t *testing.T) {
	busy := cgroupRoot + "/" + newID()
	parent := cgroupRoot + "/" + newID()
	procs := cgroupMadeByHand(t, busy) + "/cgroup.procs"
	cgroupMadeByHand(t, parent)
	cgroupMadeByHand(t, parent+"/child")
	pid, _ := startBystander(t)
	writeFile(t, procs, strconv.Itoa(pid))
	onEachBackend(t, "", func(t *testing.T, h *host) {
		assert.Contains(t, h.requireCreateRefused("cgroup.path", oci.WithCgroup(parent+"//")), "holds other cgroups")
		assert.Contains(t, h.requireCreateRefused("cgroup.path", oci.WithCgroup(busy)), "holds processes")
		t.Run("by a relative path", func(t *testing.T) {
			if !regexp.MustCompile(`(?m)^[0-9]+:pids:/$|\A0::/$`).MatchString(readFile("/proc/self/cgroup")) {
				t.Skip("a relative path starts from the shim's cgroup, which is not the root here")
			}
			assert.ErrorContains(t, h.newContainer(newID(), "true", oci.WithCgroup(busy[1:])).create(nil),
				"holds processes")
		})
		id := newID()
		cgroupMadeByHand(t, cgroupRoot+"/"+id)
		assert.Equal(t, result{stdout: "ran\n"}, h.newContainer(id, "echo ran").start(nil).finish())
	})
}

func TestACgroupInsideANeighboursIsRefused(t *testing.T) {
	needBackend(t, "runc") // Admission is the same on every backend.
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	neighbour := h.startIdle()
	refusal := h.requireCreateRefused("cgroup.path", oci.WithCgroup(cgroupRoot+"/"+neighbour.ID()+"/below"))
	assert.Contains(t, refusal, "lies in that of container "+neighbour.ID())

	spec := writeFile(t, t.TempDir()+"/spec.json", h.ctr(nil, "container", "info", "--spec", neighbour.ID()).stdout)
	checked := bulkhead("check", "--policy", h.policy, spec)
	assert.Zero(t, checked.code, "a running container's own cgroup is not held against it: %s", checked.stdout)
}
