package policy

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// anyNumber stands for a wildcard in a device rule.
const anyNumber = -1

// standardDevice reports whether every container has this device anyway.
func standardDevice(kind string, major, minor int64) bool {
	if kind != "c" && kind != "u" {
		return false
	}
	switch major {
	case 1: // null, zero, full, random, urandom
		return slices.Contains([]int64{3, 5, 7, 8, 9}, minor)
	case 5: // tty, console, ptmx
		return minor >= 0 && minor <= 2
	}
	return major == 136 // pseudo-terminals
}

// isGPU goes by number as well as name, since a spec chooses its devices' names.
// NVIDIA has major 195, and takes the others from the dynamic range.
func isGPU(d specs.LinuxDevice) bool {
	return strings.HasPrefix(d.Path, "/dev/nvidia") && d.Type == "c" && (d.Major == 195 || d.Major >= 234)
}

var gpuHooks = []string{"nvidia-ctk", "nvidia-cdi-hook", "nvidia-container-runtime-hook"}

func (a *admission) wantsGPU() bool {
	return slices.ContainsFunc(a.Spec.Linux.Devices, isGPU) ||
		slices.ContainsFunc(a.hooks(), func(h stagedHook) bool { return slices.Contains(gpuHooks, path.Base(h.Path)) })
}

// isGPUFile reports whether b is one of the driver's files that CDI mounts.
func (a *admission) isGPUFile(b bind) bool {
	return a.profile.gpu && b.readOnly && !b.Type.IsDir() && a.wantsGPU() &&
		withinAny(b.Path, []string{"/usr", "/lib", "/lib64", "/run/nvidia", "/run/nvidia-persistenced", "/etc/vulkan", "/etc/OpenCL"}) &&
		matchAny([]string{"*nvidia*", "*/libcuda*", "*/libnv*"}, b.Path)
}

func (a *admission) checkDevices() {
	var devices, gpus []string
	for _, d := range a.Spec.Linux.Devices {
		switch {
		case d.Type == "p" || standardDevice(d.Type, d.Major, d.Minor):
		case !isGPU(d):
			devices = append(devices, d.Path)
		case !a.profile.gpu:
			gpus = append(gpus, d.Path)
		}
	}
	if len(devices) > 0 {
		a.refuse("device.host", "the container asks for the node's %s; drop --device and --privileged", listed(devices))
	}
	if len(gpus) > 0 {
		a.refuse("device.host", "the container asks for the GPU %s; set gpu = true in profile %s", listed(gpus), a.profile.name)
	}
	if nics := slices.Sorted(maps.Keys(a.Spec.Linux.NetDevices)); len(nics) > 0 {
		a.refuse("device.host", "the container asks for the node's network interface %s; attach it to a network instead", listed(nics))
	}
	if r := a.Spec.Linux.Resources; r != nil {
		a.checkDeviceRules(r.Devices)
	}
}

func (a *admission) checkDeviceRules(rules []specs.LinuxDeviceCgroup) {
	gpus := map[[2]int64]bool{}
	for _, d := range a.Spec.Linux.Devices {
		gpus[[2]int64{d.Major, d.Minor}] = a.profile.gpu && isGPU(d)
	}
	var found []string
	for _, r := range rules {
		major, minor := valueOr(r.Major, anyNumber), valueOr(r.Minor, anyNumber)
		// Making a node opens nothing, and runc allows it anyway.
		if r.Allow && r.Access != "m" && !standardDevice(r.Type, major, minor) && (r.Type != "c" || !gpus[[2]int64{major, minor}]) {
			found = append(found, strings.ReplaceAll(fmt.Sprintf("%s %d:%d", cmp.Or(r.Type, "a"), major, minor), "-1", "*"))
		}
	}
	if len(found) > 0 {
		a.refuse("device.rule", "a device rule opens %s; drop --device, --device-cgroup-rule and --privileged", listed(found))
	}
}

func valueOr[T any](p *T, fallback T) T {
	if p == nil {
		return fallback
	}
	return *p
}
