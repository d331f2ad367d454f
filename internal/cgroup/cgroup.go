// Package cgroup reads the cgroup that a runtime put a container in, on v1 and
// v2, and removes one that a runtime left behind.
package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/systemd"
	"google.golang.org/protobuf/proto"
)

const mountPoint = "/sys/fs/cgroup"

// Unified reports whether the node has cgroup v2 alone.
func Unified() bool { return cgroups.IsCgroup2UnifiedMode() }

// Group is the cgroup of one process.
type Group struct {
	// paths are by controller, and from the controller's mount point.
	paths map[string]string
}

// Of returns the cgroup that a process is in. Asking the process works with
// any driver, where the spec's path would need each one's rules.
func Of(pid int) (*Group, error) {
	paths, err := cgroups.ParseCgroupFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return nil, fmt.Errorf("find the container's cgroup: %w", err)
	}
	g := &Group{paths: paths}
	if _, err := os.Stat(g.dir("memory")); err != nil && !Unified() {
		// On a node that is itself a container, each mount shows a subtree.
		for controller, p := range paths {
			if _, root, err := cgroups.FindCgroupMountpointAndRoot(mountPoint, controller); err == nil && root != "/" {
				paths[controller] = "/" + strings.TrimPrefix(p, root)
			}
		}
	}
	return g, nil
}

func (g *Group) dir(controller string) string {
	if Unified() {
		return filepath.Join(mountPoint, g.paths[""])
	}
	return filepath.Join(mountPoint, controller, g.paths[controller])
}

// Pids returns the processes in the cgroup and below it.
func (g *Group) Pids() ([]int, error) {
	// Every runtime uses the devices controller.
	pids, err := cgroups.GetAllPids(g.dir("devices"))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENODEV) {
		return nil, nil // systemd removes a cgroup as soon as it is empty
	}
	return pids, err
}

// Stats returns the cgroup's metrics in containerd's form.
func (g *Group) Stats() (proto.Message, error) {
	if Unified() {
		group, err := cgroup2.Load(g.paths[""])
		if err != nil {
			return nil, err
		}
		return group.Stat()
	}
	group, err := cgroup1.Load(func(controller cgroup1.Name) (string, error) {
		if p, ok := g.paths[string(controller)]; ok {
			return p, nil
		}
		return "", cgroup1.ErrControllerNotActive
	})
	if err != nil {
		return nil, err
	}
	return group.Stat(cgroup1.IgnoreNotExist)
}

// Purge kills what is in a container's cgroup and removes it. A runtime that
// was killed halfway through create has no record of it. A cgroup that is not
// named for the container may be someone else's, and is left alone.
func Purge(cgroupsPath, id string, bySystemd bool) error {
	if bySystemd {
		parts := strings.Split(cgroupsPath, ":")
		if len(parts) != 3 || parts[2] != id {
			return nil
		}
		slice, err := systemd.ExpandSlice(cmp.Or(parts[0], "system.slice"))
		if err != nil {
			return nil //nolint:nilerr // No runtime made a cgroup with such a name.
		}
		cgroupsPath = filepath.Join("/", slice, parts[1]+"-"+id+".scope")
	} else if !filepath.IsAbs(cgroupsPath) || filepath.Base(cgroupsPath) != id {
		return nil
	}
	roots := []string{mountPoint}
	if !Unified() {
		roots, _ = filepath.Glob(mountPoint + "/*")
		// A frozen process does not die.
		_ = cgroups.WriteFile(filepath.Join(mountPoint, "freezer", cgroupsPath), "freezer.state", "THAWED")
	}
	for _, root := range roots {
		if err := purgeDir(filepath.Join(root, cgroupsPath)); err != nil {
			return err
		}
	}
	return nil
}

func purgeDir(dir string) error {
	const patience = 3 * time.Second
	for deadline := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		err := syscall.Rmdir(dir)
		if !errors.Is(err, syscall.EBUSY) {
			return nil // gone, or never there
		}
		pids, _ := cgroups.GetAllPids(dir)
		for _, pid := range pids {
			if pid > 0 { // one in another PID namespace shows as 0
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}
		if len(pids) == 0 || time.Now().After(deadline) {
			return cgroups.RemovePath(dir)
		}
	}
}
