package firecracker

import (
	"fmt"
	"os"

	"github.com/opencontainers/cgroups"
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

func newHostCgroup(inst *backends.Instance, machine size, asked *specs.LinuxResources) (g *hostCgroup, err error) {
	g = &hostCgroup{resources: &cgroups.Resources{Memory: machine.memory + hostOverhead}}
	// The guest's kernel enforces these too, but the node does not rely on that.
	cgroup.TakeCPU(g.resources, asked)
	g.Manager, err = cgroup.Manager(inst, g.resources)
	return g, err
}

// create makes the cgroup, with pid in it.
func (g *hostCgroup) create(pid int) (err error) {
	if err := g.Apply(pid); err != nil {
		return fmt.Errorf("make the sandbox's cgroup: %w", err)
	}
	if err := g.joinDevices(pid); err != nil {
		return fmt.Errorf("make the sandbox's devices cgroup: %w", err)
	}
	if g.group, err = cgroup.Of(pid); err != nil {
		return err
	}
	return g.Set(g.resources)
}

// joinDevices puts pid in the sandbox's devices cgroup on cgroup v1. Apply leaves that controller out, since there are
// no device rules, but AddPid and GetAllPids fail without it.
func (g *hostCgroup) joinDevices(pid int) error {
	dir := g.GetPaths()["devices"]
	if dir == "" {
		return nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return cgroups.WriteCgroupProc(dir, pid)
}
