package gvisor

import (
	"cmp"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// defaultCPUPeriod is the kernel's, in microseconds.
const defaultCPUPeriod = 100_000

// avoidSystemdOnV1 names the container's cgroup by its directory. runsc has a systemd driver only for cgroup v2. On v1 it
// would take slice:prefix:name for a relative path, and put the sandbox below containerd, outside its pod's limits.
func (c *container) avoidSystemdOnV1(spec *specs.Spec) error {
	if !c.inst.SystemdCgroup || cgroup.Unified() {
		return nil
	}
	inst, err := cgroup.WithoutSystemd(c.inst)
	if err != nil {
		return err
	}
	c.inst = inst
	c.runsc.Config["systemd-cgroup"] = strconv.FormatBool(inst.SystemdCgroup)
	spec.Linux.CgroupsPath = inst.CgroupsPath
	return nil
}

// borrowPodLimits lowers the limits in a pause container's spec to those of its pod's cgroup. It returns the update that
// undoes this, or nil if it has changed nothing.
//
// runsc takes the memory and the CPUs that a sandbox shows from the sandbox's own cgroup, as it creates it. Afterwards the
// copied limits have to go, or they would keep the kubelet from resizing the pod.
func borrowPodLimits(inst *backends.Instance, spec *specs.Spec) (*specs.LinuxResources, error) {
	pod, err := cgroup.ParentLimits(inst)
	if err != nil {
		return nil, err
	}
	own := limits.Of(spec.Linux.Resources)
	resources := *cmp.Or(spec.Linux.Resources, &specs.LinuxResources{})
	var undo specs.LinuxResources

	if pod.Memory > 0 && (own.Memory <= 0 || own.Memory > pod.Memory) {
		resources.Memory = new(*cmp.Or(resources.Memory, &specs.LinuxMemory{}))
		resources.Memory.Limit = &pod.Memory
		undo.Memory = &specs.LinuxMemory{Limit: new(cmp.Or(own.Memory, -1))}
	}
	if pod.CPUQuota > 0 && (own.CPUQuota <= 0 || cpus(own) > cpus(pod)) {
		resources.CPU = new(*cmp.Or(resources.CPU, &specs.LinuxCPU{}))
		resources.CPU.Quota = &pod.CPUQuota
		resources.CPU.Period = &pod.CPUPeriod
		undo.CPU = &specs.LinuxCPU{Quota: new(int64(-1))} // EnforceLimits then sets the container's own.
	}

	if undo.Memory == nil && undo.CPU == nil {
		return nil, nil //nolint:nilnil // The comment above gives the meaning.
	}
	spec.Linux.Resources = &resources
	return &undo, nil
}

// withinParentQuota lowers a CPU quota to that of the parent cgroup on cgroup v1, where the kernel rejects a higher one.
func withinParentQuota(inst *backends.Instance, want limits.Limits) limits.Limits {
	if cgroup.Unified() || want.CPUQuota <= 0 {
		return want
	}
	if parent, err := cgroup.ParentLimits(inst); err == nil && parent.CPUQuota > 0 && cpus(want) > cpus(parent) {
		want.CPUQuota = parent.CPUQuota
		want.CPUPeriod = parent.CPUPeriod
	}
	return want
}

// fitQuotaToPod applies withinParentQuota to a subcontainer's spec. runsc makes an empty cgroup with its limits, for
// cAdvisor.
func fitQuotaToPod(inst *backends.Instance, spec *specs.Spec) {
	own := limits.Of(spec.Linux.Resources)
	fitted := withinParentQuota(inst, own)
	if fitted == own {
		return
	}
	spec.Linux.Resources = new(*spec.Linux.Resources)
	spec.Linux.Resources.CPU = new(*spec.Linux.Resources.CPU)
	spec.Linux.Resources.CPU.Quota = &fitted.CPUQuota
	spec.Linux.Resources.CPU.Period = &fitted.CPUPeriod
}

func cpus(l limits.Limits) float64 {
	return float64(l.CPUQuota) / float64(cmp.Or(l.CPUPeriod, defaultCPUPeriod))
}
