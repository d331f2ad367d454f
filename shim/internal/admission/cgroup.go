package admission

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/systemd"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

const cgroupRoot = "/sys/fs/cgroup"

// describeCgroup tells the policy what is already in the cgroup that a backend would use for cgroupsPath.
func describeCgroup(store state.Store, cgroupsPath, namespace, id string) (policy.Cgroup, error) {
	// `bulkhead check` may be given a running container, whose cgroup is in use by that container itself. This opens no
	// gap for Create, because a second container cannot claim the same name.
	record, err := store.Find(namespace, id)
	if err == nil && record.CgroupsPath == cgroupsPath && record.Shim.Alive() {
		return policy.Cgroup{}, nil
	}

	var found policy.Cgroup
	for _, name := range cgroupNames(cgroupsPath, id) {
		dirs, err := cgroupDirs(name)
		if err != nil {
			return found, err
		}
		found.Inside = cmp.Or(found.Inside, enclosingContainer(store, name))
		for _, dir := range dirs {
			if err := addCgroupContents(dir, &found); err != nil {
				return found, err
			}
		}
	}
	return found, nil
}

// addCgroupContents notes in found whether the cgroup at dir has processes or child cgroups. It need not exist.
func addCgroupContents(dir string, found *policy.Cgroup) error {
	entries, err := os.ReadDir(dir)
	if isMissingCgroup(err) {
		return nil
	}
	if err != nil {
		return err
	}
	pids, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	if err != nil && !isMissingCgroup(err) {
		return err
	}
	found.HasProcesses = found.HasProcesses || len(pids) > 0
	found.HasChildren = found.HasChildren || slices.ContainsFunc(entries, fs.DirEntry.IsDir)
	return nil
}

// isMissingCgroup includes ENODEV, which a cgroup's files return while the cgroup is being removed.
func isMissingCgroup(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV)
}

// enclosingContainer returns the ID of the container whose cgroup is an ancestor of the named one, or "".
func enclosingContainer(store state.Store, name string) string {
	if !filepath.IsAbs(name) {
		return ""
	}
	hierarchy := cgroupRoot
	if !cgroups.IsCgroup2UnifiedMode() {
		hierarchy = filepath.Join(cgroupRoot, "devices")
	}
	for parent := filepath.Dir(filepath.Clean(name)); parent != "/"; parent = filepath.Dir(parent) {
		// The parent cgroups that clients create have no processes, so an ordinary Create reads no records.
		pids, _ := os.ReadFile(filepath.Join(hierarchy, parent, "cgroup.procs"))
		if len(pids) == 0 {
			continue
		}
		isParent := func(other string) bool { return filepath.Clean(other) == parent }
		records, _ := store.List()
		for _, record := range records {
			if slices.ContainsFunc(cgroupNames(record.CgroupsPath, record.ID), isParent) {
				return record.ID
			}
		}
	}
	return ""
}

// cgroupNames returns the cgroup paths, absolute or relative, that cgroupsPath can stand for.
func cgroupNames(cgroupsPath, id string) []string {
	parts := strings.Split(cgroupsPath, ":")
	switch {
	case cgroupsPath == "" && id == "":
		return nil
	case cgroupsPath == "":
		// runc uses the ID as a relative path, and the other backends use it as an absolute one.
		return []string{id, "/" + id}
	case len(parts) != 3 || filepath.IsAbs(cgroupsPath):
		return []string{cgroupsPath}
	default:
		return systemdCgroupNames(parts[0], parts[1], parts[2])
	}
}

// systemdCgroupNames returns the cgroup paths for the systemd driver's slice:prefix:name.
func systemdCgroupNames(slice, prefix, name string) []string {
	parent, err := systemd.ExpandSlice(cmp.Or(slice, "system.slice"))
	if err != nil {
		return nil // No runtime creates a cgroup in a slice whose name is invalid.
	}
	names := []string{filepath.Join("/", parent, prefix+"-"+name+".scope")}

	// A name that is itself a slice is used without the prefix. runc looks for it in the parent, while systemd derives
	// its place from the dashes in it.
	if expanded, err := systemd.ExpandSlice(name); err == nil {
		names = append(names, filepath.Join("/", parent, name), filepath.Join("/", expanded))
	}
	return names
}

// cgroupDirs returns a cgroup's directory in each hierarchy.
func cgroupDirs(name string) ([]string, error) {
	if !filepath.IsAbs(name) {
		return relativeCgroupDirs(name)
	}
	if cgroups.IsCgroup2UnifiedMode() {
		return []string{filepath.Join(cgroupRoot, name)}, nil
	}
	var dirs []string
	hierarchies, err := os.ReadDir(cgroupRoot)
	for _, hierarchy := range hierarchies {
		if hierarchy.IsDir() {
			dirs = append(dirs, filepath.Join(cgroupRoot, hierarchy.Name(), name))
		}
	}
	return dirs, err
}

// relativeCgroupDirs resolves a relative cgroup path, which starts from the shim's own cgroup.
func relativeCgroupDirs(name string) ([]string, error) {
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	if cgroups.IsCgroup2UnifiedMode() {
		// runc starts from the parent, because a v2 cgroup that has processes cannot delegate controllers to children.
		return []string{
			filepath.Join(cgroupRoot, own[""], name),
			filepath.Join(cgroupRoot, filepath.Dir(own[""]), name),
		}, nil
	}
	var dirs []string
	hierarchies, err := cgroups.GetCgroupMounts(false)
	for _, hierarchy := range hierarchies {
		if start, err := hierarchy.GetOwnCgroup(own); err == nil {
			dirs = append(dirs, filepath.Join(hierarchy.Mountpoint, strings.TrimPrefix(start, hierarchy.Root), name))
		}
	}
	return dirs, err
}
