package firecracker

import (
	"fmt"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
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
	cgroup.CopyCPULimits(g.resources, asked)
	g.Manager, err = cgroup.Manager(inst, g.resources)
	return g, err
}

// create makes the cgroup, with pid in it.
func (g *hostCgroup) create(pid int) (err error) {
	if err := cgroup.Join(g.Manager, pid); err != nil {
		return fmt.Errorf("make the sandbox's cgroup: %w", err)
	}
	if g.group, err = cgroup.Of(pid); err != nil {
		return err
	}
	return g.Set(g.resources)
}
