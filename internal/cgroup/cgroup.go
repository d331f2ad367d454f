// Package cgroup works with containers' cgroups, on cgroup v1 and v2.
//
// A Group is the cgroup that a runtime has put a process in: it gives the metrics, the OOM kills and the limits.
// Manager creates a cgroup for a backend that has no OCI runtime, and Purge removes one that a runtime has left behind.
// A Sidecar charges a helper process to a container.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/opencontainers/cgroups"
)

const mountPoint = "/sys/fs/cgroup"

// Unified reports whether the host has only cgroup v2.
func Unified() bool { return cgroups.IsCgroup2UnifiedMode() }

// Group is the cgroup of one process.
type Group struct {
	// paths maps each controller to the cgroup's path below that controller's mount point. The key for cgroup v2 is "".
	paths map[string]string
}

// Of returns the cgroup that a process is in. Reading /proc/PID/cgroup works with every cgroup driver, whereas each
// driver has its own rules for the spec's cgroupsPath.
func Of(pid int) (*Group, error) {
	paths, err := cgroups.ParseCgroupFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return nil, fmt.Errorf("find the container's cgroup: %w", err)
	}

	g := &Group{paths: paths}
	if _, err := os.Stat(g.dir("memory")); err != nil && !Unified() {
		g.trimMountRoots()
	}
	return g, nil
}

// trimMountRoots corrects the paths on a cgroup v1 host that is itself a container. Each mount there shows only a
// subtree, while /proc/PID/cgroup gives the path from the hierarchy's real root.
func (g *Group) trimMountRoots() {
	for controller, path := range g.paths {
		_, root, err := cgroups.FindCgroupMountpointAndRoot(mountPoint, controller)
		if err == nil && root != "/" {
			g.paths[controller] = "/" + strings.TrimPrefix(path, root)
		}
	}
}

// dir returns the cgroup's directory for a controller. On cgroup v2 it is the same for all of them.
func (g *Group) dir(controller string) string {
	if Unified() {
		return filepath.Join(mountPoint, g.paths[""])
	}
	return filepath.Join(mountPoint, controller, g.paths[controller])
}

// ID returns the cgroup ID that eBPF programs see, which is the inode number of the cgroup's directory. On cgroup v1 it
// is the ID in the devices hierarchy.
func (g *Group) ID() (uint64, error) {
	dir := g.dir("devices")
	var stat syscall.Stat_t
	if err := syscall.Stat(dir, &stat); err != nil {
		return 0, fmt.Errorf("find the cgroup %s: %w", dir, err)
	}
	return stat.Ino, nil
}

// Pids returns the processes in the cgroup and its descendants.
func (g *Group) Pids() ([]int, error) {
	// Every runtime uses the devices controller.
	pids, err := cgroups.GetAllPids(g.dir("devices"))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) {
		return nil, nil // systemd removes a cgroup as soon as it is empty.
	}
	return pids, err
}
