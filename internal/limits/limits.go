// Package limits describes the cgroup limits that the task service has every backend verify against the kernel.
package limits

import (
	"cmp"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Limits are the cgroup limits that a profile can set. As in the runtime spec, -1 means unlimited, and zero leaves the
// cgroup's value unchanged.
type Limits struct {
	// Memory and MemoryAndSwap are in bytes.
	Memory, MemoryAndSwap int64
	// CPUQuota and CPUPeriod are in microseconds.
	CPUQuota  int64
	CPUPeriod uint64
	Pids      int64
}

// Enforcer is implemented by the container of every built-in backend.
type Enforcer interface {
	// EnforceLimits sets the limits where the runtime may not have, and reads them back from the kernel.
	// It returns an error if a limit is not in force.
	EnforceLimits(Limits) error
}

// Of returns the limits that resources sets. resources may be nil.
func Of(resources *specs.LinuxResources) Limits { return Limits{}.Updated(resources) }

// Updated returns the limits that are in force after an update. Clients send nil or zero for a limit that does not
// change.
func (l Limits) Updated(resources *specs.LinuxResources) Limits {
	if resources == nil {
		return l
	}

	if memory := resources.Memory; memory != nil {
		if limit := valueOf(memory.Limit); limit != 0 {
			l.Memory = limit
			// cgroup v2 limits swap separately, so the sum changes with the memory limit and is no longer known.
			l.MemoryAndSwap = 0
		}
		l.MemoryAndSwap = cmp.Or(valueOf(memory.Swap), l.MemoryAndSwap)
	}
	if cpu := resources.CPU; cpu != nil {
		l.CPUQuota = cmp.Or(valueOf(cpu.Quota), l.CPUQuota)
		l.CPUPeriod = cmp.Or(valueOf(cpu.Period), l.CPUPeriod)
	}
	if pids := resources.Pids; pids != nil && pids.Limit != nil {
		// Runtimes disagree on what zero means here, so no limit is expected after it.
		l.Pids = *pids.Limit
	}

	// A raw cgroup v2 setting overrides the typed field, so no limit is expected after it. Admission has removed the
	// settings that a profile's limit governs.
	for file := range resources.Unified {
		switch file {
		case "memory.max":
			l.Memory = 0
			l.MemoryAndSwap = 0
		case "memory.swap.max":
			l.MemoryAndSwap = 0
		case "cpu.max":
			l.CPUQuota = 0
			l.CPUPeriod = 0
		case "pids.max":
			l.Pids = 0
		}
	}
	return l
}

func valueOf[T int64 | uint64](pointer *T) T {
	if pointer == nil {
		return 0
	}
	return *pointer
}
