package policy

import (
	"path"
	"slices"
	"strings"
)

// checkCgroupPath matters because deleting a container kills all in its cgroup.
func (a *admission) checkCgroupPath() {
	p := a.Spec.Linux.CgroupsPath
	if p != "" && (path.Clean("/"+p) == "/" || slices.Contains(strings.Split(p, "/"), "..")) {
		a.refuse("cgroup.path", "the cgroup %s is not the container's own; name a cgroup below the root, with no ..", p)
	}
}
