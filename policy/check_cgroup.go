package policy

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// checkCgroupPath requires a cgroup that is the container's alone, because deleting a container kills every process
// in its cgroup.
func (a *admission) checkCgroupPath() {
	p := a.Spec.Linux.CgroupsPath
	if p != "" && (path.Clean("/"+p) == "/" || slices.Contains(strings.Split(p, "/"), "..")) {
		a.refuse("cgroup.path", "the cgroup %s is not the container's own; name a cgroup below the root, with no ..", p)
		return
	}
	const fix = "name a new cgroup, or an empty one, with --cgroup or --cgroup-parent"
	if a.isParentCgroup(p) {
		a.refuse("cgroup.path", "the cgroup %s is one that other containers or the host's services are put in; "+
			"name a cgroup below it", p)
		return
	}
	name := cmp.Or(p, "named for the container "+a.ID)
	cgroup, err := a.host.Cgroup(p)
	switch {
	case err != nil:
		a.refuse("cgroup.path", "the cgroup %s cannot be examined (%s); %s", name, err.Error(), fix)
	case cgroup.Inside != "":
		a.refuse("cgroup.path", "the cgroup %s lies in that of container %s, whose limits it would use up; %s",
			name, cgroup.Inside, fix)
	case cgroup.HasProcesses:
		a.refuse("cgroup.path", "the cgroup %s already holds processes, "+
			"which would get the container's limits and end with it; %s", name, fix)
	case cgroup.HasChildren:
		a.refuse("cgroup.path", "the cgroup %s already holds other cgroups, "+
			"which would get the container's limits and end with it; %s", name, fix)
	}
}

// isParentCgroup reports whether systemd or a client puts other cgroups in this one. It goes by name, because such a
// cgroup may still be empty or missing.
func (a *admission) isParentCgroup(cgroupsPath string) bool {
	name := path.Base(cgroupsPath)
	if name == a.ID {
		return false
	}
	parents := []string{
		"/init.scope", "/docker", "/kubepods", "/kubepods/besteffort", "/kubepods/burstable",
		"/" + criNamespace, "/" + a.Namespace,
	}
	return strings.HasSuffix(name, ".slice") || cgroupsPath != "" && slices.Contains(parents, path.Clean(cgroupsPath))
}
