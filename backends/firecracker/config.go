package firecracker

import (
	"cmp"
	"math"
	"runtime"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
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
	// sharesPerCPU is what the kubelet turns a request for one CPU into.
	sharesPerCPU = 1024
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
	pod, err := cgroup.ParentLimited(&req.Instance)
	if err != nil {
		return machineConfig{}, err
	}
	config := machineConfig{
		dir:        machineDir(&req.Instance),
		size:       sizeFor(decision.Spec, decision.Limits, pod),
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

	config.cgroup, err = newHostCgroup(&req.Instance, config.size, decision.Spec.Linux.Resources)
	return config, err
}

// sizeFor derives a VM's size from a container's limits, or from the annotations in which CRI gives a whole pod's.
// A pod's author can forge those annotations, but cannot get past the pod's cgroup or the profile's ceiling with them.
//
// The annotations are sums over the containers that have a limit. pod tells whether all of them do. If not, the others
// need room too, and a VM cannot grow when they arrive.
func sizeFor(spec *specs.Spec, limits policy.Limits, pod cgroup.Limited) machineSize {
	memory := memoryFor(spec, pod.Memory)
	return machineSize{
		cpus:           max(1, min(cpusFor(spec, pod.CPU), int64(runtime.NumCPU()), maxCPUs)),
		memory:         memory + memory/32 + guestOverhead,
		workloadMemory: memory,
		disk:           cmp.Or(limits.Disk, defaultDisk),
	}
}

// memoryFor returns the memory for a VM's containers. A pause container's own limit is the profile's ceiling.
func memoryFor(spec *specs.Spec, podIsLimited bool) int64 {
	own := min(valueOrZero(guestResources(spec.Linux.Resources).Memory.Limit), 1<<47)
	sum := podAnnotation(spec, "memory")
	switch {
	case podIsLimited && sum > 0 && (own <= 0 || sum < own):
		return sum
	case own > 0:
		return own
	default:
		return sum + defaultMemory
	}
}

func cpusFor(spec *specs.Spec, podIsLimited bool) int64 {
	own := guestResources(spec.Linux.Resources).CPU
	if quota := valueOrZero(own.Quota); quota > 0 {
		period := int64(valueOrZero(own.Period)) //nolint:gosec // The kernel allows at most a second.
		return divideRoundingUp(quota, cmp.Or(period, defaultCPUPeriod))
	}

	sum := divideRoundingUp(podAnnotation(spec, "cpu-quota"), cmp.Or(podAnnotation(spec, "cpu-period"), defaultCPUPeriod))
	if podIsLimited && sum > 0 {
		return sum
	}
	requested := divideRoundingUp(podAnnotation(spec, "cpu-shares"), sharesPerCPU)
	return max(sum+defaultCPUs, requested)
}

// podAnnotation returns one of CRI's figures for the whole pod, or zero.
func podAnnotation(spec *specs.Spec, name string) int64 {
	// Limiting the value to 48 bits keeps the sums that use it from overflowing.
	n, _ := strconv.ParseInt(spec.Annotations["io.kubernetes.cri.sandbox-"+name], 10, 48)
	return max(n, 0)
}

func divideRoundingUp(a, b int64) int64 {
	return int64(math.Ceil(float64(a) / float64(b)))
}
