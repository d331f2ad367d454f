package firecracker

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/cgroup"
)

// hostOverhead is for Firecracker itself and the file servers.
const hostOverhead = 128 << 20

// hostCgroup is the sandbox's cgroup on the node, which holds Firecracker and the file servers.
type hostCgroup struct {
	cgroups.Manager
	resources *cgroups.Resources
	// group is set by create.
	group *cgroup.Group
}

func cgroupsPath(inst *backends.Instance) string {
	if inst.SystemdCgroup {
		return cmp.Or(inst.CgroupsPath, ":bulkhead:"+inst.ID)
	}
	return cmp.Or(inst.CgroupsPath, "/"+inst.ID)
}

func cgroupManager(inst *backends.Instance, resources *cgroups.Resources) (cgroups.Manager, error) {
	// The jail has the only devices that Firecracker can reach.
	resources.SkipDevices = true
	config := &cgroups.Cgroup{Path: cgroupsPath(inst), Resources: resources}
	if inst.SystemdCgroup {
		parts := strings.Split(config.Path, ":")
		if len(parts) != 3 {
			return nil, fmt.Errorf("the cgroup path %s is not slice:prefix:name, as the systemd driver needs", config.Path)
		}
		config = &cgroups.Cgroup{Systemd: true, Parent: parts[0], ScopePrefix: parts[1], Name: parts[2], Resources: resources}
	}
	return manager.New(config)
}

func newHostCgroup(inst *backends.Instance, machine size, asked *specs.LinuxResources) (g *hostCgroup, err error) {
	g = &hostCgroup{resources: &cgroups.Resources{Memory: machine.memory + hostOverhead}}
	g.takeCPU(asked)
	g.Manager, err = cgroupManager(inst, g.resources)
	return g, err
}

// takeCPU notes the CPU limits that asked sets. The guest's kernel enforces
// them too, but the node does not rely on that.
func (g *hostCgroup) takeCPU(asked *specs.LinuxResources) {
	cpu, r := value(value(asked).CPU), g.resources
	r.CpuShares, r.CpuQuota, r.CpuPeriod = cmp.Or(value(cpu.Shares), r.CpuShares), cmp.Or(value(cpu.Quota), r.CpuQuota), cmp.Or(value(cpu.Period), r.CpuPeriod)
	r.CpuWeight = cgroups.ConvertCPUSharesToCgroupV2Value(r.CpuShares)
	r.CpusetCpus, r.CpusetMems = cmp.Or(cpu.Cpus, r.CpusetCpus), cmp.Or(cpu.Mems, r.CpusetMems)
}

// create makes the cgroup, with pid in it.
func (g *hostCgroup) create(pid int) (err error) {
	if err := g.Apply(pid); err != nil {
		return fmt.Errorf("make the sandbox's cgroup: %w", err)
	}
	if g.group, err = cgroup.Of(pid); err != nil {
		return err
	}
	return g.Set(g.resources)
}

func removeHostCgroup(inst *backends.Instance) error {
	m, err := cgroupManager(inst, &cgroups.Resources{})
	if err != nil || !m.Exists() {
		return nil //nolint:nilerr // Then none was made.
	}
	if pids, _ := m.GetAllPids(); len(pids) > 0 {
		return nil // it is not the sandbox's alone
	}
	return m.Destroy()
}
