package policy

import (
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// ReadOnlyPaths is what mounts.readonly asks for in one writable host mount. The caller of Admit must enforce it.
type ReadOnlyPaths struct {
	// Mount is the index of the mount in the spec.
	Mount int `json:"mount"`
	// Paths are relative to the mount's source, and may be globs. "." stands for the source itself.
	Paths []string `json:"paths"`
	// MountPoints are where the spec has other mounts inside this one.
	MountPoints []MountPoint `json:"mount_points,omitempty"`
}

// MountPoint is a path that the runtime will mount something on, and that it creates if it is missing.
type MountPoint struct {
	// Path is relative to the source of the mount that it lies in.
	Path string `json:"path"`
	Dir  bool   `json:"dir"`
}

// Protects reports whether mounts.readonly applies to the spec's mount with the given index.
func (d *Decision) Protects(mount int) bool {
	return slices.ContainsFunc(d.ReadOnly, func(r ReadOnlyPaths) bool { return r.Mount == mount })
}

const gitConfig = ".git/config"

// gitRedirections are the files in .git from which git reads more configuration, or learns that it is elsewhere.
// Protecting .git/config would achieve nothing without them. See gitrepository-layout(5).
var gitRedirections = []string{"commondir", "config.worktree", "worktrees/*/commondir", "worktrees/*/config.worktree"}

// readOnlyEntries returns mounts.readonly, with the paths that it implies.
func (p *profile) readOnlyEntries() []string {
	entries := slices.Clone(p.ReadOnly)
	for _, entry := range p.ReadOnly {
		if !strings.HasSuffix("/"+entry, "/"+gitConfig) {
			continue
		}
		for _, name := range gitRedirections {
			entries = append(entries, path.Join(path.Dir(entry), name))
		}
	}
	return entries
}

// resolveReadOnly applies mounts.readonly to each writable mount of a host directory or file. A volume that the client
// has made for its containers is not one of those: nobody works in it on the host.
func (a *admission) resolveReadOnly() {
	if len(a.profile.ReadOnly) == 0 {
		return
	}
	entries := a.profile.readOnlyEntries()
	for _, b := range a.binds {
		isFileOrDir := b.Type.IsRegular() || b.Type.IsDir()
		if b.index == RootFS || b.readOnly || !isFileOrDir || a.clientOwns(b) || a.isSafeMount(b) {
			continue
		}
		a.decision.ReadOnly = append(a.decision.ReadOnly, ReadOnlyPaths{
			Mount:       b.index,
			Paths:       a.readOnlyPathsIn(b, entries),
			MountPoints: a.mountPointsIn(b),
		})
	}
}

// readOnlyPathsIn returns the entries, and what remains of each if the mount is itself the start of it: a mount of .git
// has .git/hooks at hooks. Only an entry that starts with a dot is specific enough to be recognised in that way.
func (a *admission) readOnlyPathsIn(b bind, entries []string) []string {
	var paths []string
	if b.Type.IsDir() {
		paths = slices.Clone(entries)
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry, ".") {
			continue
		}
		names := strings.Split(entry, "/")
		for count := 1; count <= len(names); count++ {
			start := "/" + path.Join(names[:count]...)
			rest := path.Join(".", path.Join(names[count:]...))
			onHost := strings.HasSuffix(b.Path, start) || strings.HasSuffix(b.Origin, start)
			// A whole entry does not count by its destination alone, or no directory could serve as an agent's ~/.claude.
			inContainer := rest != "." && strings.HasSuffix(a.files.destinations[b.index].path, start)
			if onHost || inContainer {
				paths = append(paths, rest)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func (a *admission) mountPointsIn(outer bind) []MountPoint {
	var points []MountPoint
	top := a.files.destinations[outer.index].path
	for i, dest := range a.files.destinations {
		inner, isInside := strings.CutPrefix(dest.path, top+"/")
		if dest.err != nil || dest.parent != outer.index || !isInside {
			continue
		}
		isFile := slices.ContainsFunc(a.binds, func(b bind) bool { return b.index == i && b.Type&fs.ModeDir == 0 })
		points = append(points, MountPoint{Path: inner, Dir: !isFile})
	}
	return points
}

// checkReadOnlyPropagation refuses the propagation settings that do not work with mounts.readonly. A protected mount must
// be a slave, so that it receives the new read-only mount when the host replaces a file.
func (a *admission) checkReadOnlyPropagation() {
	if len(a.decision.ReadOnly) == 0 {
		return
	}
	root := a.Spec.Linux.RootfsPropagation
	if strings.HasSuffix(root, "private") || strings.HasSuffix(root, "unbindable") {
		a.refuse("mount.readonly", "mounts.readonly of profile %s cannot be kept up under the root's %s propagation; "+
			"use rslave", a.profile.Name, root)
	}
	for _, r := range a.decision.ReadOnly {
		m := a.Spec.Mounts[r.Mount]
		if slices.Contains(m.Options, "shared") || slices.Contains(m.Options, "rshared") {
			a.refuse("mount.readonly", "mounts.readonly of profile %s cannot be enforced in the shared mount at %s; "+
				"use rslave or HostToContainer", a.profile.Name, m.Destination)
		}
	}
}

// mountCapabilities let a process on the host's kernel unmount a read-only mount, or open a file by its handle.
var mountCapabilities = []string{"CAP_DAC_READ_SEARCH", "CAP_SYS_ADMIN"}

// readOnlyBypassCapabilities lists the process's capabilities that could bypass mounts.readonly at the given isolation.
func (a *admission) readOnlyBypassCapabilities(isolation Isolation) string {
	if len(a.decision.ReadOnly) == 0 || isolation != IsolationContainer {
		return ""
	}
	return a.heldAmong(mountCapabilities)
}

func (a *admission) requireProtectedMounts(c candidate) string {
	if len(a.decision.ReadOnly) == 0 {
		return ""
	}
	if !c.ProtectsMounts {
		return "it cannot enforce mounts.readonly; mount the directory read-only"
	}
	if c.isEngine() {
		return "" // Its workload has neither those capabilities nor a system call that mounts.
	}
	if held := a.readOnlyBypassCapabilities(c.Isolation); held != "" {
		return "it cannot enforce mounts.readonly against " + held + "; drop that"
	}
	// The default seccomp profile is what keeps a process from creating a mount namespace that lacks the mounts.
	if c.Isolation == IsolationContainer && a.waives("harden.seccomp") {
		return "it cannot enforce mounts.readonly while harden.seccomp is waived; remove the waiver"
	}
	return ""
}

func (a *admission) checkExecReadOnly() {
	if a.process.Capabilities == nil {
		return // It inherits its container's capabilities, which have been checked.
	}
	if held := a.readOnlyBypassCapabilities(a.decision.Backend.Isolation); held != "" {
		a.refuse("floor.capability", "mounts.readonly cannot be enforced on %s against an exec with %s; "+
			"run it without --privileged", a.decision.Backend.Name, held)
	}
}

// overriddenOptions would drop the read-only mounts inside a protected mount, make them writable, or keep out later ones.
var overriddenOptions = []string{"bind", "rbind", "rrw", "private", "rprivate", "slave", "rslave", "unbindable", "runbindable"}

// protectMounts makes each protected mount a recursive slave. What the spec's own options say about the host's mounts
// still holds, because the shim applies them when it clones the source.
func (a *admission) protectMounts(mounts []specs.Mount) {
	if len(a.decision.ReadOnly) == 0 {
		return
	}
	// Audit mode waives this for a profile that cannot be narrowed, which is known only now.
	if slices.ContainsFunc(a.verdict.Waived, func(v Violation) bool { return v.Check == "harden.seccomp" }) {
		a.refuse("mount.readonly", "mounts.readonly of profile %s cannot be enforced on %s under this seccomp profile; "+
			"use the default one", a.profile.Name, a.decision.Backend.Name)
	}

	isOverridden := func(option string) bool { return slices.Contains(overriddenOptions, option) }
	var destinations []string
	for _, r := range a.decision.ReadOnly {
		m := &mounts[r.Mount]
		m.Options = slices.DeleteFunc(slices.Clone(m.Options), isOverridden)
		m.Options = append(m.Options, "rbind", "rslave")
		if len(r.Paths) > 0 {
			destinations = append(destinations, m.Destination)
		}
	}
	if len(destinations) > 0 {
		a.changed("made %s read-only in %s", shortList(a.profile.ReadOnly), shortList(destinations))
	}
}

// readOnlyWarnings finds a list that protects git's hooks, but not the configuration that can replace them.
func (p *profile) readOnlyWarnings(warn warnFunc) {
	for _, entry := range p.ReadOnly {
		if !strings.HasSuffix("/"+entry, "/.git/hooks") {
			continue
		}
		config := path.Join(path.Dir(entry), "config")
		if !slices.ContainsFunc(p.ReadOnly, func(other string) bool { return withinEntry(config, other) }) {
			warn(p.line, "mounts.readonly lists %s but not %s, where core.hooksPath can name other hooks; add it", entry, config)
		}
	}
}
