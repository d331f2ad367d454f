package policy

import (
	"errors"
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

var ordinaryFilesystems = []string{"tmpfs", "proc", "sysfs", "devpts", "mqueue", "cgroup", "cgroup2"}

// is reports whether m mounts a new filesystem of the given type.
func is(m specs.Mount, fsType string) bool { return m.Type == fsType && !IsBind(m) }

// written returns m's destination before symlinks. Docker lets it be relative.
func written(m specs.Mount) string { return path.Clean("/" + m.Destination) }

func (a *admission) checkMountTypes() {
	for _, m := range a.Spec.Mounts {
		if slices.Contains(m.Options, "remount") {
			a.refuse("mount.type", "the mount at %s would remount what is there; remove the remount option", m.Destination)
		} else if !IsBind(m) && !slices.Contains(ordinaryFilesystems, m.Type) {
			a.refuse("mount.type", "the mount at %s has the type '%s'; mount it on the node and bind that folder", m.Destination, m.Type)
		}
	}
}

func (a *admission) checkKernelMounts() {
	for i, m := range a.Spec.Mounts {
		switch {
		case is(m, "sysfs") && !ReadOnly(m):
			a.refuse("mount.sys-writable", "sysfs at %s would be writable; drop --privileged, or mount it ro", m.Destination)
		case is(m, "sysfs") && a.files.destinations[i].path != "/sys":
			a.refuse("mount.sys-writable", "sysfs at %s would escape the masked paths; mount it on a folder at /sys", a.files.destinations[i].path)
		case (is(m, "cgroup") || is(m, "cgroup2")) && !ReadOnly(m):
			a.refuse("mount.cgroup-writable", "the cgroups at %s would be writable; drop --privileged, or mount them ro", m.Destination)
		}
	}
}

func (a *admission) checkPropagation() {
	shared := func(option string) bool { return option == "shared" || option == "rshared" }
	if p := a.Spec.Linux.RootfsPropagation; shared(p) {
		a.refuse("mount.propagation", "the root has %s propagation, so its mounts could appear on the node; use rslave or rprivate", p)
	}
	for _, m := range a.Spec.Mounts {
		if slices.ContainsFunc(m.Options, shared) {
			a.refuse("mount.propagation", "the mount at %s is shared, so mounts under it would appear on the node; use rslave or HostToContainer", m.Destination)
		}
	}
}

// procOverrides are the files that LXCFS stands in for. No runtime writes to them.
var procOverrides = []string{
	"/proc/cpuinfo", "/proc/diskstats", "/proc/loadavg", "/proc/meminfo", "/proc/slabinfo", "/proc/stat", "/proc/swaps", "/proc/uptime",
}

// checkProc keeps /proc the real procfs, which the runtime writes security labels and sysctls to.
func (a *admission) checkProc() {
	for i, m := range a.Spec.Mounts {
		switch dest := a.files.destinations[i]; {
		case is(m, "proc") && written(m) != "/proc":
			a.refuse("mount.proc", "procfs at %s would escape the masked paths; mount it at /proc alone", m.Destination)
		case is(m, "proc") && dest.path != "/proc":
			a.refuse("mount.proc", "/proc in the image is a symlink to %s; make it a folder", dest.path)
		case is(m, "proc") && dest.parent != RootFS:
			a.refuse("mount.proc", "/proc would lie in the mount at %s; remove that mount", a.Spec.Mounts[dest.parent].Destination)
		case !is(m, "proc") && (within(dest.path, "/proc") || within(written(m), "/proc")) && !slices.Contains(procOverrides, dest.path):
			a.refuse("mount.proc", "the mount at %s would cover %s; mount it outside /proc", m.Destination, dest.path)
		}
	}
}

// checkDev keeps /dev the runtime's own. It binds /dev/null over masked paths
// and a terminal over /dev/console, and a symlink there aims those at /proc.
func (a *admission) checkDev() {
	private := false
	for i, m := range a.Spec.Mounts {
		switch dest := a.files.destinations[i].path; {
		case written(m) == "/dev" && dest != "/dev":
			a.refuse("mount.dev", "/dev in the image is a symlink to %s; make it a folder", dest)
			return
		case dest == "/dev":
			private = is(m, "tmpfs") && !slices.Contains(m.Options, "tmpcopyup")
		case dest == "/dev/pts" && is(m, "devpts"):
		case withinAny(dest, []string{"/dev/null", "/dev/console", "/dev/ptmx", "/dev/pts"}):
			a.refuse("mount.dev", "the mount at %s would cover %s, which the runtime relies on; mount it elsewhere", m.Destination, dest)
		}
	}
	if !private {
		a.refuse("mount.dev", "/dev would not be an empty tmpfs of the container's own; mount one there")
	}
}

func (a *admission) checkDestinations() {
	for i, m := range a.Spec.Mounts {
		switch dest := a.files.destinations[i]; {
		case errors.Is(dest.err, errLookups):
			a.refuse("path.unresolved", "the destination %s cannot be resolved (%v); use fewer or shorter paths", m.Destination, dest.err)
			return // every later one has the same error
		case dest.err != nil && !dest.magic():
			a.refuse("path.unresolved", "the destination %s cannot be resolved (%v); mend the symlinks on the way to it", m.Destination, dest.err)
		case dest.path == "/":
			a.refuse("mount.destination", "the mount at %s would cover the whole root; mount it on a folder", m.Destination)
		case dest.leftVolume != "":
			a.refuse("mount.destination", "a symlink in the volume at %s leads the destination %s out of it, to %s; remove the symlink", dest.leftVolume, m.Destination, dest.path)
		}
	}
}
