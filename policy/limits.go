package policy

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/docker/go-units"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// defaultCPUPeriod is the kernel's, in microseconds.
const defaultCPUPeriod = 100_000

// above reports whether a limit is past a ceiling. For both, zero or less is none.
func above[T ~int64 | ~float64](limit, ceiling T) bool {
	return ceiling > 0 && (limit <= 0 || limit > ceiling)
}

// A ceiling applies the profile's limit to one resource.
type ceiling struct {
	name string
	// unifiedFiles are the cgroup v2 files through which linux.resources.unified could set the same limit.
	unifiedFiles []string
	// asked returns the part of r that sets the limit, or nil if r leaves it alone.
	asked func(r *specs.LinuxResources) []int64
	// lower brings r down to the limit, and says what it set if it had to.
	lower func(r *specs.LinuxResources, limits Limits) string
	// applies reports whether the profile limits this resource.
	applies func(limits Limits) bool
}

var ceilings = []ceiling{
	{
		name:         "memory",
		unifiedFiles: []string{"memory.max", "memory.swap.max"},
		asked:        askedMemory,
		lower:        lowerMemory,
		applies:      func(l Limits) bool { return l.Memory > 0 },
	},
	{
		name:         "cpus",
		unifiedFiles: []string{"cpu.max", "cpu.max.burst"},
		asked:        askedCPU,
		lower:        lowerCPU,
		applies:      func(l Limits) bool { return l.CPUs > 0 },
	},
	{
		name:         "pids",
		unifiedFiles: []string{"pids.max"},
		asked:        askedPids,
		lower:        lowerPids,
		applies:      func(l Limits) bool { return l.Pids > 0 },
	},
}

func nonZero(values ...int64) []int64 {
	if !slices.ContainsFunc(values, func(v int64) bool { return v != 0 }) {
		return nil
	}
	return values
}

func askedMemory(r *specs.LinuxResources) []int64 {
	m := valueOr(r.Memory, specs.LinuxMemory{})
	return nonZero(valueOr(m.Limit, 0), valueOr(m.Swap, 0))
}

func askedCPU(r *specs.LinuxResources) []int64 {
	c := valueOr(r.CPU, specs.LinuxCPU{})
	return nonZero(valueOr(c.Quota, 0), int64(valueOr(c.Period, 0))) //nolint:gosec // Only compared.
}

func askedPids(r *specs.LinuxResources) []int64 {
	if r.Pids == nil || r.Pids.Limit == nil {
		return nil
	}
	return []int64{*r.Pids.Limit}
}

// lowerMemory applies the limit to memory and swap together. In a spec, Swap is the sum of both.
func lowerMemory(r *specs.LinuxResources, limits Limits) (change string) {
	m := valueOr(r.Memory, specs.LinuxMemory{})
	if above(valueOr(m.Swap, 0), limits.Memory) {
		m.Swap = new(limits.Memory)
		change = "memory with swap to " + units.BytesSize(float64(limits.Memory))
	}
	if above(valueOr(m.Limit, 0), limits.Memory) {
		m.Limit = new(*m.Swap)
		change = "memory to " + units.BytesSize(float64(*m.Swap))
	}
	if m.Reservation != nil && *m.Reservation > *m.Limit {
		m.Reservation = m.Limit
		change = cmp.Or(change, "the memory reservation to "+units.BytesSize(float64(*m.Limit)))
	}
	r.Memory = &m
	return change
}

func lowerCPU(r *specs.LinuxResources, limits Limits) (change string) {
	c := valueOr(r.CPU, specs.LinuxCPU{})
	// The period is always stated, so that no quota is ever read against another.
	c.Period = new(cmp.Or(valueOr(c.Period, 0), defaultCPUPeriod))
	if above(float64(valueOr(c.Quota, 0))/float64(*c.Period), limits.CPUs) {
		c.Quota = new(int64(limits.CPUs * defaultCPUPeriod))
		c.Period = new(uint64(defaultCPUPeriod))
		change = "cpus to " + strconv.FormatFloat(limits.CPUs, 'g', -1, 64)
	}
	r.CPU = &c
	return change
}

func lowerPids(r *specs.LinuxResources, limits Limits) string {
	if asked := askedPids(r); asked != nil && !above(asked[0], limits.Pids) {
		return ""
	}
	r.Pids = &specs.LinuxPids{Limit: new(limits.Pids)}
	return "pids to " + strconv.FormatInt(limits.Pids, 10)
}

// limit returns r with the profile's limits as both default and ceiling.
func (a *admission) limit(r *specs.LinuxResources) *specs.LinuxResources {
	limits := a.profile.Limits
	if limits == (Limits{}) {
		return r
	}
	limited := valueOr(r, specs.LinuxResources{})
	a.dropExemptions(&limited)
	for _, c := range ceilings {
		if c.applies(limits) {
			a.dropUnified(&limited, c)
			if change := c.lower(&limited, limits); change != "" {
				a.changed("limited %s", change)
			}
		}
	}
	if limits.Disk > 0 {
		a.changed("limited disk to %s", units.BytesSize(float64(limits.Disk)))
	}
	if limits.Lifetime > 0 {
		a.changed("limited lifetime to %s", limits.Lifetime)
	}
	if limits.Grace > 0 {
		a.changed("scheduled SIGTERM for %s before the end of lifetime", limits.Grace)
	}
	return &limited
}

// limitUpdate refuses to raise a limit past the profile's. The kubelet repeats
// what it first asked for with each update, so that is lowered again instead.
func (a *admission) limitUpdate(r *specs.LinuxResources) *specs.LinuxResources {
	limits := a.profile.Limits
	atCreate := valueOr(a.Spec.Linux.Resources, specs.LinuxResources{})
	limited := *r
	a.dropExemptions(&limited)
	for _, c := range ceilings {
		if !c.applies(limits) {
			continue
		}
		a.dropUnified(&limited, c)
		asked := c.asked(r)
		if asked == nil {
			continue
		}
		lowered := limited
		change := c.lower(&lowered, limits)
		if !agrees(asked, c.asked(&lowered)) && !agrees(asked, c.asked(&atCreate)) {
			a.refuse("limits.ceiling", "the update raises %s above the limit of profile %s, which holds %s; "+
				"ask for less, or raise limits.%[1]s and start the container again", c.name, a.profile.Name, change)
			continue
		}
		limited = lowered
		if change != "" {
			a.changed("limited %s", change)
		}
	}
	return &limited
}

// agrees reports whether other has each value that asked sets.
func agrees(asked, other []int64) bool {
	return slices.EqualFunc(asked, other, func(a, b int64) bool { return a == 0 || a == b })
}

// dropUnified removes the entries of linux.resources.unified that would override the ceiling.
func (a *admission) dropUnified(r *specs.LinuxResources, c ceiling) {
	for _, file := range c.unifiedFiles {
		if _, ok := r.Unified[file]; ok {
			r.Unified = maps.Clone(r.Unified)
			delete(r.Unified, file)
			a.changed("dropped the cgroup setting %s, which limits.%s governs", file, c.name)
		}
	}
}

// dropExemptions removes the settings that would soften a limit of the profile.
func (a *admission) dropExemptions(r *specs.LinuxResources) {
	limits := a.profile.Limits
	if limits.CPUs > 0 && r.CPU != nil && valueOr(r.CPU.Burst, 0) > 0 {
		r.CPU = new(*r.CPU)
		r.CPU.Burst = nil
		a.changed("dropped the CPU burst, which limits.cpus governs")
	}
	// With the OOM killer off, a container at its limit hangs, and a sandbox's own processes hang with it.
	if limits.Memory > 0 && r.Memory != nil && valueOr(r.Memory.DisableOOMKiller, false) {
		r.Memory = new(*r.Memory)
		r.Memory.DisableOOMKiller = nil
		a.changed("left the OOM killer on, which enforces limits.memory")
	}
}
