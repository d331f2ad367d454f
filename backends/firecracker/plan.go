package firecracker

import (
	"cmp"
	"math"
	"runtime"
	"slices"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The size of a VM whose spec sets no limits. Memory and disk are used only as the guest touches them.
const (
	defaultMemory = 1 << 30
	defaultCPUs   = 2
	defaultDisk   = 32 << 30

	// guestOverhead is for the guest's kernel and agent, besides a share of all memory for its page tables.
	guestOverhead = 160 << 20
	maxCPUs       = 32 // Firecracker's
)

// size is a VM's, in bytes.
type size struct {
	cpus, memory, disk int64
	// workload is the memory that is left for containers.
	workload int64
}

// plan is what a machine is made from.
type plan struct {
	dir string
	size
	// netns is the network namespace to join. If it is empty, the machine has a new one.
	netns string
	// wired is whether the guest gets that namespace's interfaces.
	wired     bool
	snapshots bool
	// cgroup is nil for a trial.
	cgroup *hostCgroup
}

func planMachine(req *backends.CreateRequest) plan {
	d := req.Decision
	p := plan{dir: machineDir(&req.Instance), size: sizeFor(d.Spec, d.Limits), wired: d.Egress != policy.EgressNone, snapshots: !d.Backend.ColdBoot}
	for _, ns := range d.Spec.Linux.Namespaces {
		// Taking the node's own interfaces would cut it off.
		if ns.Type == specs.NetworkNamespace && !d.HostNetwork {
			p.netns = ns.Path
		}
	}
	return p
}

// sizeFor goes by a container's limits, or by those that CRI gives for a whole
// pod. A pod's author can forge the latter, but not the pod's cgroup or the profile's ceiling.
func sizeFor(spec *specs.Spec, limits policy.Limits) size {
	ofPod := func(name string) int64 {
		n, _ := strconv.ParseInt(spec.Annotations["io.kubernetes.cri.sandbox-"+name], 10, 48)
		return max(n, 0)
	}
	memory, quota, period := ofPod("memory"), ofPod("cpu-quota"), ofPod("cpu-period")
	r := guestResources(spec.Linux.Resources)
	if own := value(r.Memory.Limit); own > 0 && (memory == 0 || own < memory) {
		memory = min(own, 1<<47)
	}
	if own := value(r.CPU.Quota); own > 0 {
		quota, period = own, int64(value(r.CPU.Period)) //nolint:gosec // The kernel allows at most a second.
	}
	s := size{cpus: defaultCPUs, workload: cmp.Or(memory, defaultMemory), disk: cmp.Or(limits.Disk, defaultDisk)}
	if quota > 0 {
		s.cpus = int64(math.Ceil(float64(quota) / float64(cmp.Or(period, 100_000))))
	}
	s.cpus = max(1, min(s.cpus, int64(runtime.NumCPU()), maxCPUs))
	s.memory = s.workload + s.workload/32 + guestOverhead
	return s
}

func value[T any](p *T) (v T) {
	if p != nil {
		v = *p
	}
	return v
}

// guestResources returns the limits that mean something in a guest, which has
// no swap, and neither the node's CPU numbers nor its devices.
func guestResources(r *specs.LinuxResources) *specs.LinuxResources {
	all := value(r)
	memory, cpu := value(all.Memory), value(all.CPU)
	return &specs.LinuxResources{
		Memory: &specs.LinuxMemory{Limit: memory.Limit, Reservation: memory.Reservation},
		CPU:    &specs.LinuxCPU{Shares: cpu.Shares, Quota: cpu.Quota, Period: cpu.Period},
		Pids:   all.Pids,
	}
}

// guestSpec returns the spec as the agent is to run it. The agent points the root and the binds at their shares.
func guestSpec(spec *specs.Spec, inPod bool) *specs.Spec {
	guest, linux := *spec, spec.Linux
	guest.Root, guest.Mounts, guest.Hooks, guest.Annotations = new(*spec.Root), slices.Clone(spec.Mounts), nil, nil
	guest.Process = new(*spec.Process)
	guest.Process.ApparmorProfile, guest.Process.SelinuxLabel, guest.Process.ExecCPUAffinity = "", "", nil
	guest.Linux = &specs.Linux{
		Resources: guestResources(linux.Resources), Sysctl: linux.Sysctl, Seccomp: linux.Seccomp, Devices: linux.Devices,
		MaskedPaths: linux.MaskedPaths, ReadonlyPaths: linux.ReadonlyPaths, Personality: linux.Personality, TimeOffsets: linux.TimeOffsets,
		// The network is the guest's own. No container shares the rest with the agent.
		Namespaces: []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.PIDNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace}},
	}
	for _, ns := range linux.Namespaces {
		if i := slices.Index(guest.Linux.Namespaces, specs.LinuxNamespace{Type: ns.Type}); i > 0 && inPod {
			guest.Linux.Namespaces[i].Path = ns.Path
		} else if ns.Type == specs.CgroupNamespace || ns.Type == specs.TimeNamespace {
			guest.Linux.Namespaces = append(guest.Linux.Namespaces, specs.LinuxNamespace{Type: ns.Type})
		}
	}
	return &guest
}
