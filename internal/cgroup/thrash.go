package cgroup

import (
	"errors"
	"strconv"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
)

// Pressure is a v2 cgroup's memory at one moment.
type Pressure struct {
	// Limit, Used and Cache are in bytes. Cache is the part of Used that the kernel can drop and read again.
	Limit, Used, Cache uint64
	// Faults counts the times that a program had to wait for a page of a file.
	Faults uint64
}

// Pressure returns zero for what it cannot read.
func (g *Group) Pressure() (p Pressure) {
	dir := g.dir("")
	p.Limit, _ = fscommon.GetCgroupParamUint(dir, "memory.max")
	p.Used, _ = fscommon.GetCgroupParamUint(dir, "memory.current")
	if p.starved() { // the rest takes longer to read
		active, _ := fscommon.GetValueByKey(dir, "memory.stat", "active_file")
		inactive, _ := fscommon.GetValueByKey(dir, "memory.stat", "inactive_file")
		p.Cache = active + inactive
		p.Faults, _ = fscommon.GetValueByKey(dir, "memory.stat", "pgmajfault")
	}
	return p
}

// starved reports whether next to nothing of the limit is free or can be freed.
func (p Pressure) starved() bool {
	return p.Limit > 0 && p.Used-min(p.Used, p.Cache) > p.Limit-min(p.Limit/16, 4<<20)
}

// ThrashedSince reports whether programs have been pushing out each other's code since a second ago.
func (p Pressure) ThrashedSince(earlier Pressure) bool {
	const manyFaults = 8
	return earlier.starved() && p.starved() && p.Faults >= earlier.Faults+manyFaults
}

// TriggerOOM has the kernel act as if the cgroup had run out of memory, by lowering its limit for a moment.
func (g *Group) TriggerOOM(p Pressure) error {
	limit := func(bytes uint64) error {
		return cgroups.WriteFile(g.dir(""), "memory.max", strconv.FormatUint(bytes, 10))
	}
	return errors.Join(limit(p.Limit-p.Limit/8), limit(p.Limit))
}
