package policy

import (
	"path"
	"reflect"
	"slices"
	"strings"
)

// docs/spec-fields.md accounts for every field of the spec, and a test holds it to the spec's Go types.
// This file has the checks on fields that no other check has a reason to read.

// checkUnsupported refuses what no built-in backend would apply. Some clients leave an empty block behind.
func (a *admission) checkUnsupported() {
	s := a.Spec
	for _, field := range []struct {
		name string
		set  bool
	}{
		{"windows", isSet(s.Windows)},
		{"solaris", isSet(s.Solaris)},
		{"zos", isSet(s.ZOS)},
		{"freebsd", isSet(s.FreeBSD)},
		{"vm", isSet(s.VM)},
		{"linux.personality.flags", s.Linux.Personality != nil && len(s.Linux.Personality.Flags) > 0},
	} {
		if field.set {
			a.refuse("spec.unsupported", "the spec sets %s, which bulkhead neither checks nor applies; remove it",
				field.name)
		}
	}
}

func isSet[T any](block *T) bool { return block != nil && !reflect.ValueOf(*block).IsZero() }

// checkMaskedPaths refuses a relative path, and ".." in a masked one. runc skips a masked path that equals an earlier
// one once both are cleaned, so /link/../proc/kcore would mask some other file and leave /proc/kcore open.
func (a *admission) checkMaskedPaths() {
	for _, p := range slices.Concat(a.Spec.Linux.MaskedPaths, a.Spec.Linux.ReadonlyPaths) {
		if !path.IsAbs(p) {
			a.refuse("spec.invalid", "the masked or read-only path '%s' is not absolute; start it with /", p)
			return
		}
	}
	for _, p := range a.Spec.Linux.MaskedPaths {
		if slices.Contains(strings.Split(p, "/"), "..") {
			a.refuse("spec.invalid", "the masked path %s contains ..; write the path that it leads to", p)
			return
		}
	}
}

// checkMountLabel refuses an SELinux label that could inject mount options. The runtime puts it, in quotes, into the
// options of each mount.
func (a *admission) checkMountLabel() {
	if label := a.Spec.Linux.MountLabel; strings.ContainsAny(label, "\"\\\x00") {
		a.refuse("spec.invalid", "the mount label %s contains a quote, a backslash or a NUL byte; give an SELinux context",
			label)
	}
}

// mountFlags are the options that a runtime turns into flags of the mount, and does not pass to the filesystem.
// Those that matter are checked by the checks on mounts.
var mountFlags = strings.Fields(`
	defaults remount ro rw rro rrw suid nosuid rsuid rnosuid dev nodev rdev rnodev exec noexec rexec rnoexec
	atime noatime ratime rnoatime diratime nodiratime rdiratime rnodiratime relatime norelatime rrelatime rnorelatime
	strictatime nostrictatime rstrictatime rnostrictatime lazytime nolazytime iversion noiversion
	symfollow nosymfollow rsymfollow rnosymfollow sync async dirsync mand nomand silent loud
	private rprivate slave rslave shared rshared unbindable runbindable`)

// kernelMountOptions has the filesystems that show the host's kernel, and the options of each that only hide
// more of it. Others reach further: procfs's pidns= shows another PID namespace, and cgroup2's apply host-wide.
// Each tmpfs and devpts is a filesystem of its own, so its options affect nothing else.
var kernelMountOptions = map[string][]string{
	"proc": {"hidepid", "gid", "subset"}, "sysfs": nil, "mqueue": nil, "cgroup": nil, "cgroup2": nil,
}

func (a *admission) checkMountOptions() {
	for _, m := range a.Spec.Mounts {
		known, showsKernel := kernelMountOptions[m.Type]
		if !showsKernel || IsBind(m) {
			continue
		}
		unknown := slices.DeleteFunc(slices.Clone(m.Options), func(option string) bool {
			name, value, _ := strings.Cut(option, "=")
			// The kernel would take what follows a comma for another option.
			return slices.Contains(mountFlags, option) || slices.Contains(known, name) && !strings.Contains(value, ",")
		})
		if len(unknown) > 0 {
			a.refuse("mount.option", "the %s mount at %s has the option %s, which could reach beyond the container; "+
				"remove it", m.Type, m.Destination, shortList(unknown))
		}
	}
}
