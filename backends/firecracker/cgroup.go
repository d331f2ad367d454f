package firecracker

import (
	"fmt"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
)

// hostOverhead is the memory for Firecracker itself and the file servers.
const hostOverhead = 128 << 20

// hostCgroup is the sandbox's cgroup on the host, which holds Firecracker and the file servers.
type hostCgroup struct {
	cgroups.Manager
	resources *cgroups.Resources
	// group is set by create.
	group *cgroup.Group
}

// newHostCgroup describes the cgroup, but does not create it.
func newHostCgroup(inst *backends.Instance, size machineSize, requested *specs.LinuxResources) (*hostCgroup, error) {
	resources := &cgroups.Resources{Memory: size.memory + hostOverhead}
	// The guest's kernel enforces the CPU limits too, but the host does not rely on that.
	cgroup.CopyCPULimits(resources, requested)

	manager, err := cgroup.Manager(inst, resources)
	if err != nil {
		return nil, err
	}
	return &hostCgroup{Manager: manager, resources: resources}, nil
}

// create creates the cgroup with pid in it, and sets its limits.
func (g *hostCgroup) create(pid int) error {
	if err := cgroup.Join(g.Manager, pid); err != nil {
		return fmt.Errorf("make the sandbox's cgroup: %w", err)
	}
	group, err := cgroup.Of(pid)
	if err != nil {
		return err
	}
	g.group = group
	return g.Set(g.resources)
}
