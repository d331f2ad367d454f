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

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

const cgroupRoot = "/sys/fs/cgroup"

// describeCgroup says what is in the cgroup that a backend would take cgroupsPath for.
func describeCgroup(cgroupsPath, namespace, id string) (found policy.Cgroup, err error) {
	// bulkhead check may be given a running container, whose cgroup is its own. No second one can take its name.
	if r, err := state.NewStore(backends.DefaultDirs()).Load(filepath.Join(backends.RunDir, namespace, id)); err == nil && r.CgroupsPath == cgroupsPath && r.Shim.Alive() {
		return found, nil
	}
	var dirs []string
	for _, name := range cgroupNames(cgroupsPath, id) {
		more, err := cgroupDirs(name)
		if err != nil {
			return found, err
		}
		dirs = append(dirs, more...)
		found.Inside = cmp.Or(found.Inside, enclosingContainer(name))
	}
	for _, dir := range dirs {
		entries, err := os.ReadDir(dir)
		if isNoCgroup(err) {
			continue
		}
		if err != nil {
			return found, err
		}
		pids, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		if err != nil && !isNoCgroup(err) {
			return found, err
		}
		found.HasProcesses = found.HasProcesses || len(pids) > 0
		found.HasChildren = found.HasChildren || slices.ContainsFunc(entries, fs.DirEntry.IsDir)
	}
	return found, nil
}

// enclosingContainer returns the ID of the container whose cgroup the named one lies below, or nothing.
func enclosingContainer(name string) string {
	if !filepath.IsAbs(name) {
		return ""
	}
	hierarchy := cgroupRoot
	if !cgroups.IsCgroup2UnifiedMode() {
		hierarchy = filepath.Join(cgroupRoot, "devices")
	}
	for parent := filepath.Dir(filepath.Clean(name)); parent != "/"; parent = filepath.Dir(parent) {
		// The clients' own parents have no processes, so an ordinary start reads no records.
		pids, _ := os.ReadFile(filepath.Join(hierarchy, parent, "cgroup.procs"))
		if len(pids) == 0 {
			continue
		}
		records, _ := state.NewStore(backends.DefaultDirs()).List()
		for _, r := range records {
			isParent := func(other string) bool { return filepath.Clean(other) == parent }
			if slices.ContainsFunc(cgroupNames(r.CgroupsPath, r.ID), isParent) {
				return r.ID
			}
		}
	}
	return ""
}

// isNoCgroup includes ENODEV, which the files of a cgroup give while it is being removed.
func isNoCgroup(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV)
}

// cgroupNames returns the paths, absolute or relative, that cgroupsPath can stand for.
func cgroupNames(cgroupsPath, id string) []string {
	parts := strings.Split(cgroupsPath, ":")
	switch {
	case cgroupsPath == "" && id == "":
		return nil
	case cgroupsPath == "":
		// runc takes the ID for a relative path, and the other backends for an absolute one.
		return []string{id, "/" + id}
	case len(parts) != 3 || filepath.IsAbs(cgroupsPath):
		return []string{cgroupsPath}
	}
	// This is systemd's slice:prefix:name. No runtime makes a cgroup in a slice whose name is invalid.
	parent, err := systemd.ExpandSlice(cmp.Or(parts[0], "system.slice"))
	if err != nil {
		return nil
	}
	names := []string{filepath.Join("/", parent, parts[1]+"-"+parts[2]+".scope")}
	// A name that is a slice is taken whole. runc looks for it in the parent, and systemd places it by its dashes.
	if slice, err := systemd.ExpandSlice(parts[2]); err == nil {
		names = append(names, filepath.Join("/", parent, parts[2]), filepath.Join("/", slice))
	}
	return names
}

// cgroupDirs returns a cgroup's directory in each hierarchy. A relative name starts from the shim's own cgroup.
func cgroupDirs(name string) (dirs []string, err error) {
	unified := cgroups.IsCgroup2UnifiedMode()
	if filepath.IsAbs(name) && unified {
		return []string{filepath.Join(cgroupRoot, name)}, nil
	}
	if filepath.IsAbs(name) {
		hierarchies, err := os.ReadDir(cgroupRoot)
		for _, hierarchy := range hierarchies {
			if hierarchy.IsDir() {
				dirs = append(dirs, filepath.Join(cgroupRoot, hierarchy.Name(), name))
			}
		}
		return dirs, err
	}
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	if unified {
		// runc starts from the parent, since a cgroup that has processes cannot give controllers to children.
		return []string{filepath.Join(cgroupRoot, own[""], name), filepath.Join(cgroupRoot, filepath.Dir(own[""]), name)}, nil
	}
	hierarchies, err := cgroups.GetCgroupMounts(false)
	for _, hierarchy := range hierarchies {
		if start, err := hierarchy.GetOwnCgroup(own); err == nil {
			dirs = append(dirs, filepath.Join(hierarchy.Mountpoint, strings.TrimPrefix(start, hierarchy.Root), name))
		}
	}
	return dirs, err
}
