package task

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/cgroups"
)

// joinCgroup moves the shim into the cgroup that the option ShimCgroup names, if any.
func joinCgroup(path string) error {
	if path == "" {
		return nil
	}
	path = filepath.Clean("/" + path)
	dirs := []string{"/sys/fs/cgroup" + path}
	if !cgroups.IsCgroup2UnifiedMode() {
		dirs, _ = filepath.Glob("/sys/fs/cgroup/*" + path)
	}
	if len(dirs) == 0 {
		return fmt.Errorf("the ShimCgroup %s does not exist", path)
	}
	for _, dir := range dirs {
		if err := cgroups.WriteCgroupProc(dir, os.Getpid()); err != nil {
			return fmt.Errorf("join the ShimCgroup %s: %w", path, err)
		}
	}
	return nil
}
