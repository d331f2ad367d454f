package firecracker

import (
	"cmp"
	"math"
	"runtime"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// These are the size of a VM whose spec sets no limits. Memory and disk are allocated only as the guest touches them.
const (
	defaultMemory = 1 << 30
	defaultCPUs   = 2
	defaultDisk   = 32 << 30
)

const (
	// guestOverhead is the memory for the guest's kernel and agent. The kernel's page tables get a share on top of it.
	guestOverhead = 160 << 20
	// maxCPUs is the most that Firecracker supports.
	maxCPUs = 32
	// defaultCPUPeriod is the kernel's default CFS period, in microseconds.
	defaultCPUPeriod = 100_000
)

// machineSize is the size of a VM. Memory and disk are in bytes.
type machineSize struct {
	cpus, memory, disk int64
	// workloadMemory is the part of memory that is for containers.
	workloadMemory int64
}

// memoryMiB returns memory rounded up to the next higher multiple of 2 MiB.
func (s machineSize) memoryMiB() int64 {
	return (s.memory>>21 + 1) * 2
}

// machineConfig describes a machine to start.
type machineConfig struct {
	// dir holds the jail, the disk and the machine's record.
	dir  string
	size machineSize
	// netns is the path of the network namespace to join. If it is empty, the machine gets a new one.
	netns string
	// hasNetwork is true if the guest takes over that namespace's interfaces.
	hasNetwork bool
	// cacheDir is the root of the snapshot cache. It is empty if snapshots are turned off.
	cacheDir string
	// cgroup is nil for a trial boot.
	cgroup *hostCgroup
}

func newMachineConfig(req *backends.CreateRequest, cacheDir string) (machineConfig, error) {
	decision := req.Decision
	config := machineConfig{
		dir:        machineDir(&req.Instance),
		size:       sizeFor(decision.Spec, decision.Limits),
		hasNetwork: decision.Egress != policy.EgressNone,
	}
	if !decision.Backend.ColdBoot {
		config.cacheDir = cacheDir
	}
	for _, ns := range decision.Spec.Linux.Namespaces {
		// A VM never joins the host's namespace, because taking over those interfaces would disconnect the host.
		if ns.Type == specs.NetworkNamespace && !decision.HostNetwork {
			config.netns = ns.Path
		}
	}

	var err error
	config.cgroup, err = newHostCgroup(&req.Instance, config.size, decision.Spec.Linux.Resources)
	return config, err
}

// sizeFor derives a VM's size from a container's limits, or from the annotations in which CRI gives a whole pod's.
// A pod's author can forge those annotations, but cannot get past the pod's cgroup or the profile's ceiling with them.
func sizeFor(spec *specs.Spec, limits policy.Limits) machineSize {
	podLimit := func(name string) int64 {
		// Limiting the value to 48 bits keeps the sums below from overflowing.
		n, _ := strconv.ParseInt(spec.Annotations["io.kubernetes.cri.sandbox-"+name], 10, 48)
		return max(n, 0)
	}
	resources := guestResources(spec.Linux.Resources)

	memory := podLimit("memory")
	if own := valueOrZero(resources.Memory.Limit); own > 0 && (memory == 0 || own < memory) {
		memory = min(own, 1<<47)
	}
	memory = cmp.Or(memory, defaultMemory)

	quota := podLimit("cpu-quota")
	period := podLimit("cpu-period")
	if own := valueOrZero(resources.CPU.Quota); own > 0 {
		quota = own
		period = int64(valueOrZero(resources.CPU.Period)) //nolint:gosec // The kernel allows at most a second.
	}
	cpus := int64(defaultCPUs)
	if quota > 0 {
		cpus = int64(math.Ceil(float64(quota) / float64(cmp.Or(period, defaultCPUPeriod))))
	}

	return machineSize{
		cpus:           max(1, min(cpus, int64(runtime.NumCPU()), maxCPUs)),
		memory:         memory + memory/32 + guestOverhead,
		workloadMemory: memory,
		disk:           cmp.Or(limits.Disk, defaultDisk),
	}
}
