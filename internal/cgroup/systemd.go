package cgroup

import "strings"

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
