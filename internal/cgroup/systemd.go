package cgroup

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/opencontainers/cgroups/systemd"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// systemdPath is a spec's cgroupsPath in the form that the systemd driver takes: slice:prefix:name.
type systemdPath struct {
	slice, prefix, name string
}

func parseSystemdPath(cgroupsPath string) (systemdPath, bool) {
	parts := strings.Split(cgroupsPath, ":")
	if len(parts) != 3 {
		return systemdPath{}, false
	}
	return systemdPath{slice: parts[0], prefix: parts[1], name: parts[2]}, true
}

// scope returns the name of the systemd unit, which is also that of the cgroup's directory.
func (p systemdPath) scope() string { return p.prefix + "-" + p.name + ".scope" }

// dir returns the path of the unit's cgroup below a hierarchy's root.
func (p systemdPath) dir() (string, error) {
	slice, err := systemd.ExpandSlice(cmp.Or(p.slice, "system.slice"))
	return filepath.Join("/", slice, p.scope()), err
}

// WithoutSystemd returns inst with the cgroup that the systemd driver would make, as a path for the cgroupfs driver.
func WithoutSystemd(inst backends.Instance) (backends.Instance, error) {
	unit, ok := parseSystemdPath(Path(&inst))
	if !inst.SystemdCgroup || !ok {
		return inst, nil
	}
	dir, err := unit.dir()
	inst.CgroupsPath = dir
	inst.SystemdCgroup = false
	return inst, err
}
