package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/go-units"
	"github.com/opencontainers/cgroups"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

const (
	// defaultCPUPeriod is the kernel's default CFS period, in microseconds.
	defaultCPUPeriod = 100_000
	// cpuTolerance allows for systemd, which rounds a quota up to a whole percent of a CPU.
	cpuTolerance = 0.01
)

var unlimited = math.Inf(1)

// VerifyLimits returns an error unless the kernel enforces the limits, or lower ones, on the cgroup.
func (g *Group) VerifyLimits(want limits.Limits) error { return g.limitReader().verify(want) }

// limitReader reads a cgroup's effective limits. Each is the lowest that the cgroup or any of its ancestors has.
type limitReader struct {
	unified bool
	// dir returns the cgroup's directory for a controller.
	dir func(controller string) string
}

func (g *Group) limitReader() limitReader { return limitReader{unified: Unified(), dir: g.dir} }

func (r limitReader) verify(want limits.Limits) error {
	cpus := float64(want.CPUQuota) / float64(cmp.Or(want.CPUPeriod, defaultCPUPeriod))
	checks := []struct {
		name, controller string
		want, tolerance  float64
		read             func() float64
		format           func(float64) string
	}{
		{"memory", "memory", float64(want.Memory), 0, r.memory, units.BytesSize},
		{"memory with swap", "memory", float64(want.MemoryAndSwap), 0, r.memoryAndSwap, units.BytesSize},
		{"cpus", "cpu", cpus, cpuTolerance, r.cpus, formatNumber},
		{"pids", "pids", float64(want.Pids), 0, r.pids, formatNumber},
	}

	for _, check := range checks {
		if check.want <= 0 {
			continue
		}
		actual := check.read()
		if actual <= check.want+check.tolerance {
			continue
		}

		found := "no limit"
		if actual != unlimited {
			found = check.format(actual)
		}
		return errdefs.ErrFailedPrecondition.WithMessage(fmt.Sprintf(
			"bulkhead: the limit of %s on %s does not hold, since the cgroup %s has %s; "+
				"enable the %s controller there, and use a runtime that applies a spec's cgroup and resources",
			check.format(check.want), check.name, r.dir(check.controller), found, check.controller))
	}
	return nil
}

func formatNumber(n float64) string { return strconv.FormatFloat(n, 'f', -1, 64) }

func (r limitReader) memory() float64 {
	if r.unified {
		return r.lowestInFile("memory", "memory.max")
	}
	return r.lowestInFile("memory", "memory.limit_in_bytes")
}

// memoryAndSwap returns the limit on the sum of the two. On a host without swap accounting it returns the memory limit.
func (r limitReader) memoryAndSwap() float64 {
	switch {
	case !r.hasSwapAccounting():
		return r.memory()
	case r.unified:
		// cgroup v2 limits swap alone, where v1 limits the sum.
		return r.memory() + r.lowestInFile("memory", r.swapFile())
	default:
		return r.lowestInFile("memory", r.swapFile())
	}
}

func (r limitReader) swapFile() string {
	if r.unified {
		return "memory.swap.max"
	}
	return "memory.memsw.limit_in_bytes"
}

func (r limitReader) hasSwapAccounting() bool {
	_, err := os.Stat(filepath.Join(r.dir("memory"), r.swapFile()))
	return !errors.Is(err, fs.ErrNotExist)
}

// cpus returns the CFS quota as a number of CPUs.
func (r limitReader) cpus() float64 {
	return r.lowest("cpu", func(dir string) float64 {
		var quota, period string
		if r.unified {
			quota, period, _ = strings.Cut(readFile(dir, "cpu.max"), " ")
		} else {
			quota = readFile(dir, "cpu.cfs_quota_us")
			period = readFile(dir, "cpu.cfs_period_us")
		}

		if parseLimit(period) == unlimited {
			return unlimited
		}
		return parseLimit(quota) / parseLimit(period)
	})
}

func (r limitReader) pids() float64 { return r.lowestInFile("pids", "pids.max") }

func (r limitReader) lowestInFile(controller, file string) float64 {
	return r.lowest(controller, func(dir string) float64 { return parseLimit(readFile(dir, file)) })
}

// lowest returns the lowest value that read gives for the cgroup and its ancestors.
func (r limitReader) lowest(controller string, read func(dir string) float64) float64 {
	lowest := unlimited
	for dir := r.dir(controller); dir != "/"; dir = filepath.Dir(dir) {
		// A directory without cgroup.procs is above the root of the cgroup file system.
		if !cgroups.PathExists(filepath.Join(dir, cgroups.CgroupProcesses)) {
			break
		}
		lowest = min(lowest, read(dir))
	}
	return lowest
}

// readFile returns "" for a file that cannot be read. That counts as no limit, so verification fails closed.
func readFile(dir, name string) string {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(data))
}

// parseLimit parses the content of a limit's file. The kernel writes no limit as "max", as -1, or on cgroup v1 as the
// largest multiple of the page size.
func parseLimit(text string) float64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 || n > math.MaxInt64-int64(os.Getpagesize()) {
		return unlimited
	}
	return float64(n)
}
