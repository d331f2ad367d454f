package firecracker

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// guestSpec returns the spec that the agent is to run. The agent points the rootfs and the bind mounts at their shares.
func guestSpec(spec *specs.Spec, joinsPod bool) *specs.Spec {
	guest := *spec
	guest.Root = new(*spec.Root)
	guest.Mounts = slices.Clone(spec.Mounts)
	guest.Hooks = nil
	guest.Annotations = nil

	guest.Process = new(*spec.Process)
	guest.Process.ApparmorProfile = ""
	guest.Process.SelinuxLabel = ""
	guest.Process.ExecCPUAffinity = nil

	linux := spec.Linux
	guest.Linux = &specs.Linux{
		Namespaces:    guestNamespaces(linux.Namespaces, joinsPod),
		Resources:     guestResources(linux.Resources),
		Sysctl:        linux.Sysctl,
		Seccomp:       linux.Seccomp,
		Devices:       linux.Devices,
		MaskedPaths:   linux.MaskedPaths,
		ReadonlyPaths: linux.ReadonlyPaths,
		Personality:   linux.Personality,
		TimeOffsets:   linux.TimeOffsets,
	}
	return &guest
}

// guestNamespaces returns a container's namespaces in the guest. Every container uses the guest's initial network
// namespace. None shares its mount, PID, IPC or UTS namespace with the agent, but it may share the last three with its pod.
func guestNamespaces(requested []specs.LinuxNamespace, joinsPod bool) []specs.LinuxNamespace {
	namespaces := []specs.LinuxNamespace{
		{Type: specs.MountNamespace},
		{Type: specs.PIDNamespace},
		{Type: specs.IPCNamespace},
		{Type: specs.UTSNamespace},
	}
	for _, ns := range requested {
		i := slices.Index(namespaces, specs.LinuxNamespace{Type: ns.Type})
		switch {
		case joinsPod && i >= 0 && ns.Type != specs.MountNamespace:
			namespaces[i].Path = ns.Path
		case ns.Type == specs.CgroupNamespace || ns.Type == specs.TimeNamespace:
			namespaces = append(namespaces, specs.LinuxNamespace{Type: ns.Type})
		}
	}
	return namespaces
}

// guestResources returns the limits that apply in a guest, which has no swap, and neither the host's CPU numbers nor its
// devices. Memory and CPU are never nil in the result.
func guestResources(resources *specs.LinuxResources) *specs.LinuxResources {
	all := valueOrZero(resources)
	memory := valueOrZero(all.Memory)
	cpu := valueOrZero(all.CPU)
	return &specs.LinuxResources{
		Memory: &specs.LinuxMemory{Limit: memory.Limit, Reservation: memory.Reservation},
		CPU:    &specs.LinuxCPU{Shares: cpu.Shares, Quota: cpu.Quota, Period: cpu.Period},
		Pids:   all.Pids,
	}
}

func valueOrZero[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
