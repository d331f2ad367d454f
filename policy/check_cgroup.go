package policy

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// checkCgroupPath matters because deleting a container kills all in its cgroup.
func (a *admission) checkCgroupPath() {
	p := a.Spec.Linux.CgroupsPath
	if p != "" && (path.Clean("/"+p) == "/" || slices.Contains(strings.Split(p, "/"), "..")) {
		a.refuse("cgroup.path", "the cgroup %s is not the container's own; name a cgroup below the root, with no ..", p)
		return
	}
	const fix = "name a new cgroup, or an empty one, with --cgroup or --cgroup-parent"
	name := cmp.Or(p, "named for the container "+a.ID)
	switch cgroup, err := a.host.Cgroup(p); {
	case err != nil:
		a.refuse("cgroup.path", "the cgroup %s cannot be examined (%s); %s", name, err.Error(), fix)
	case cgroup.HasProcesses:
		a.refuse("cgroup.path", "the cgroup %s already holds processes, which would get the container's limits and end with it; %s", name, fix)
	case cgroup.HasChildren:
		a.refuse("cgroup.path", "the cgroup %s already holds other cgroups, which would get the container's limits and end with it; %s", name, fix)
	}
}
