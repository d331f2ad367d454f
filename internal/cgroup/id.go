package cgroup

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// ID returns the number by which eBPF programs know the cgroup, which is its inode's.
// On cgroup v1 it is that of the cgroup in the devices hierarchy.
func (g *Group) ID() (uint64, error) {
	var stat unix.Stat_t
	if err := unix.Stat(g.dir("devices"), &stat); err != nil {
		return 0, fmt.Errorf("find the cgroup %s: %w", g.dir("devices"), err)
	}
	return stat.Ino, nil
}
