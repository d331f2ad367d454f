package cgroup

import (
	"cmp"
	"fmt"
	"os"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// Path returns the cgroup that Manager creates, in the form of a spec's cgroupsPath.
func Path(inst *backends.Instance) string {
	if inst.SystemdCgroup {
		return cmp.Or(inst.CgroupsPath, ":bulkhead:"+inst.ID)
	}
	return cmp.Or(inst.CgroupsPath, "/"+inst.ID)
}

// Manager returns the cgroup manager for a backend that has no OCI runtime to create its cgroup. It sets no device
// rules, because such a backend runs its processes in a jail.
func Manager(inst *backends.Instance, resources *cgroups.Resources) (cgroups.Manager, error) {
	resources.SkipDevices = true
	if !inst.SystemdCgroup {
		return manager.New(&cgroups.Cgroup{Path: Path(inst), Resources: resources})
	}

	unit, ok := parseSystemdPath(Path(inst))
	if !ok {
		return nil, fmt.Errorf("the cgroup path %s is not slice:prefix:name, as the systemd driver needs", inst.CgroupsPath)
	}
	return manager.New(&cgroups.Cgroup{
		Systemd:     true,
		Parent:      unit.slice,
		ScopePrefix: unit.prefix,
		Name:        unit.name,
		Resources:   resources,
	})
}

// Join creates a Manager's cgroup, and moves pid into it.
func Join(m cgroups.Manager, pid int) error {
	if err := m.Apply(pid); err != nil {
		return err
	}

	// On cgroup v1, Apply skips the devices controller because there are no device rules. It is needed all the same,
	// since processes are listed and added through that hierarchy.
	dir := m.GetPaths()["devices"]
	if dir == "" {
		return nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return cgroups.WriteCgroupProc(dir, pid)
}

// Remove removes the cgroup that a Manager created, unless it still has processes, which are then someone else's.
func Remove(inst *backends.Instance) error {
	m, err := Manager(inst, &cgroups.Resources{})
	if err != nil {
		return nil //nolint:nilerr // Manager failed in the same way at Create, so there is no cgroup.
	}
	if pids, _ := m.GetAllPids(); len(pids) > 0 {
		return nil
	}

	// Without systemd, Exists cannot be trusted: an Apply that was interrupted has created only some of v1's
	// directories.
	if inst.SystemdCgroup && !m.Exists() {
		return nil
	}
	return m.Destroy()
}

// CopyCPULimits copies the CPU limits that requested sets to dst, and leaves the others unchanged.
func CopyCPULimits(dst *cgroups.Resources, requested *specs.LinuxResources) {
	if requested == nil || requested.CPU == nil {
		return
	}

	cpu := requested.CPU
	CopyLimit(&dst.CpuShares, cpu.Shares)
	CopyLimit(&dst.CpuQuota, cpu.Quota)
	CopyLimit(&dst.CpuPeriod, cpu.Period)
	dst.CpuWeight = cgroups.ConvertCPUSharesToCgroupV2Value(dst.CpuShares)
	dst.CpusetCpus = cmp.Or(cpu.Cpus, dst.CpusetCpus)
	dst.CpusetMems = cmp.Or(cpu.Mems, dst.CpusetMems)
}

// CopyLimit copies requested to dst unless it is nil or zero, which clients send for a limit that does not change.
func CopyLimit[T int64 | uint64](dst, requested *T) {
	if requested != nil && *requested != 0 {
		*dst = *requested
	}
}
