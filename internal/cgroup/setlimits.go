package cgroup

import (
	"fmt"
	"path/filepath"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// SetLimits writes the limits to the cgroup, but only if it is the one that the container's spec names. A runtime that
// ignores the spec's cgroupsPath leaves its processes in containerd's own cgroup, which must not be limited.
func (g *Group) SetLimits(inst *backends.Instance, want limits.Limits) error {
	if want == (limits.Limits{}) {
		return nil
	}
	config := &cgroups.Cgroup{Resources: g.resourcesFor(want)}

	var scope string
	if unit, ok := parseSystemdPath(Path(inst)); ok && inst.SystemdCgroup {
		config.Parent = unit.slice
		config.ScopePrefix = unit.prefix
		config.Name = unit.name
		scope = unit.scope()
	}

	controllers := []string{"memory", "cpu", "pids"}
	if Unified() {
		controllers = []string{""}
	}
	dirs := map[string]string{}
	for _, controller := range controllers {
		dir := g.dir(controller)
		switch filepath.Base(dir) {
		case scope:
			// The limits must be set through systemd, or it would restore the unit's old values when it reloads.
			config.Systemd = true
			dirs[controller] = dir
		case filepath.Base(Path(inst)):
			dirs[controller] = dir
		}
	}
	if len(dirs) == 0 {
		return nil
	}

	m, err := manager.NewWithPaths(config, dirs)
	if err != nil {
		return err
	}
	if err := m.Set(config.Resources); err != nil {
		return fmt.Errorf("set the container's limits: %w", err)
	}
	return nil
}

// PersistNoSwap tells systemd that a container may use no swap, if that is what the limits say.
//
// On cgroup v2, runc and the cgroup manager write a swap limit of zero to the cgroup, but leave the unit's
// MemorySwapMax as it was. systemd would then lift the limit at its next reload.
func (g *Group) PersistNoSwap(inst *backends.Instance, want limits.Limits) error {
	if !inst.SystemdCgroup || !Unified() || !forbidsSwap(want) {
		return nil
	}
	return g.SetLimits(inst, limits.Limits{Memory: want.Memory, MemoryAndSwap: want.MemoryAndSwap})
}

func forbidsSwap(l limits.Limits) bool {
	return l.Memory > 0 && l.MemoryAndSwap == l.Memory
}

// resourcesFor converts limits to the cgroup manager's type. It leaves out swap if the host has no swap accounting.
func (g *Group) resourcesFor(want limits.Limits) *cgroups.Resources {
	resources := &cgroups.Resources{
		Memory:      want.Memory,
		CpuQuota:    want.CPUQuota,
		CpuPeriod:   want.CPUPeriod,
		SkipDevices: true,
	}
	if g.limitReader().hasSwapAccounting() {
		resources.MemorySwap = want.MemoryAndSwap
		if Unified() && forbidsSwap(want) {
			// The manager passes a zero on to systemd only in this form. See PersistNoSwap.
			resources.Unified = map[string]string{"memory.swap.max": "0"}
		}
	}
	if want.Pids != 0 {
		resources.PidsLimit = &want.Pids
	}
	return resources
}
