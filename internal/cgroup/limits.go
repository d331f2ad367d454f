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
	"github.com/opencontainers/cgroups/manager"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

const (
	// defaultCPUPeriod is the kernel's, in microseconds.
	defaultCPUPeriod = 100_000
	// cpuRounding allows for systemd, which rounds a quota up to a whole percent of a CPU.
	cpuRounding = 0.01
)

var unlimited = math.Inf(1)

// hierarchy reads the limits of a cgroup, each as the lowest that it or an ancestor has.
type hierarchy struct {
	unified bool
	// dir returns the cgroup's directory for a controller.
	dir func(controller string) string
}

func (g *Group) hierarchy() hierarchy { return hierarchy{unified: Unified(), dir: g.dir} }

// VerifyLimits returns an error unless the kernel holds the cgroup to the limits.
func (g *Group) VerifyLimits(want limits.Limits) error { return g.hierarchy().verify(want) }

func (h hierarchy) verify(want limits.Limits) error {
	number := func(n float64) string { return strconv.FormatFloat(n, 'f', -1, 64) }
	cpus := float64(want.CPUQuota) / float64(cmp.Or(want.CPUPeriod, defaultCPUPeriod))
	for _, limit := range []struct {
		name, controller string
		want, tolerance  float64
		read             func() float64
		format           func(float64) string
	}{
		{"memory", "memory", float64(want.Memory), 0, h.memory, units.BytesSize},
		{"memory with swap", "memory", float64(want.MemoryAndSwap), 0, h.memoryAndSwap, units.BytesSize},
		{"cpus", "cpu", cpus, cpuRounding, h.cpus, number},
		{"pids", "pids", float64(want.Pids), 0, h.pids, number},
	} {
		if limit.want <= 0 {
			continue
		}
		actual := limit.read()
		if actual <= limit.want+limit.tolerance {
			continue
		}
		found := "no limit"
		if actual != unlimited {
			found = limit.format(actual)
		}
		return errdefs.ErrFailedPrecondition.WithMessage(fmt.Sprintf(
			"bulkhead: the limit of %s on %s does not hold, since the cgroup %s has %s; "+
				"enable the %s controller there, and use a runtime that applies a spec's cgroup and resources",
			limit.format(limit.want), limit.name, h.dir(limit.controller), found, limit.controller))
	}
	return nil
}

func (h hierarchy) memory() float64 {
	if h.unified {
		return h.lowestIn("memory", "memory.max")
	}
	return h.lowestIn("memory", "memory.limit_in_bytes")
}

// memoryAndSwap counts memory alone on a host that has no swap accounting.
func (h hierarchy) memoryAndSwap() float64 {
	switch {
	case !h.accountsSwap():
		return h.memory()
	case h.unified:
		return h.memory() + h.lowestIn("memory", h.swapFile())
	default:
		return h.lowestIn("memory", h.swapFile())
	}
}

func (h hierarchy) swapFile() string {
	if h.unified {
		return "memory.swap.max"
	}
	return "memory.memsw.limit_in_bytes"
}

func (h hierarchy) accountsSwap() bool {
	_, err := os.Stat(filepath.Join(h.dir("memory"), h.swapFile()))
	return !errors.Is(err, fs.ErrNotExist)
}

func (h hierarchy) cpus() float64 {
	return h.lowest("cpu", func(dir string) float64 {
		quota, period, _ := strings.Cut(readFile(dir, "cpu.max"), " ")
		if !h.unified {
			quota, period = readFile(dir, "cpu.cfs_quota_us"), readFile(dir, "cpu.cfs_period_us")
		}
		if parseLimit(period) == unlimited {
			return unlimited
		}
		return parseLimit(quota) / parseLimit(period)
	})
}

func (h hierarchy) pids() float64 { return h.lowestIn("pids", "pids.max") }

func (h hierarchy) lowestIn(controller, file string) float64 {
	return h.lowest(controller, func(dir string) float64 { return parseLimit(readFile(dir, file)) })
}

// lowest walks up to the root of the cgroup filesystem, above which there is no cgroup.procs.
func (h hierarchy) lowest(controller string, read func(dir string) float64) float64 {
	lowest := unlimited
	for dir := h.dir(controller); dir != "/"; dir = filepath.Dir(dir) {
		if !cgroups.PathExists(filepath.Join(dir, cgroups.CgroupProcesses)) {
			break
		}
		lowest = min(lowest, read(dir))
	}
	return lowest
}

// readFile returns nothing for a file that cannot be read, which is then taken for no limit.
func readFile(dir, name string) string {
	data, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(data))
}

// parseLimit knows the three spellings of no limit: max, -1, and v1's largest multiple of the page size.
func parseLimit(text string) float64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 || n > math.MaxInt64-int64(os.Getpagesize()) {
		return unlimited
	}
	return float64(n)
}

// SetLimits writes the limits to the cgroup, if it is the one that the container's spec names. A runtime
// that ignores the spec leaves its processes in containerd's cgroup, which must not get them.
func (g *Group) SetLimits(inst *backends.Instance, want limits.Limits) error {
	if want == (limits.Limits{}) {
		return nil
	}
	config := &cgroups.Cgroup{Resources: &cgroups.Resources{
		Memory: want.Memory, CpuQuota: want.CPUQuota, CpuPeriod: want.CPUPeriod, SkipDevices: true,
	}}
	if g.hierarchy().accountsSwap() {
		config.MemorySwap = want.MemoryAndSwap
	}
	if want.Pids != 0 {
		config.PidsLimit = &want.Pids
	}
	controllers := []string{"memory", "cpu", "pids"}
	if Unified() {
		controllers = []string{""}
	}
	var scope string
	if parts := strings.Split(Path(inst), ":"); inst.SystemdCgroup && len(parts) == 3 {
		config.Parent, config.ScopePrefix, config.Name = parts[0], parts[1], parts[2]
		scope = config.ScopePrefix + "-" + config.Name + ".scope"
	}
	dirs := map[string]string{}
	for _, controller := range controllers {
		dir := g.dir(controller)
		switch filepath.Base(dir) {
		case scope:
			// systemd would put the unit's old values back when it reloads.
			config.Systemd = true
			dirs[controller] = dir
		case filepath.Base(Path(inst)):
			dirs[controller] = dir
		}
	}
	if len(dirs) == 0 {
		return nil
	}
	m, err := manager.NewWithPaths(config, dirs)
	if err != nil {
		return err
	}
	if err := m.Set(config.Resources); err != nil {
		return fmt.Errorf("set the container's limits: %w", err)
	}
	return nil
}
