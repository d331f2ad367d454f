package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/opencontainers/cgroups"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

const (
	// sidecarName is the name of the child cgroup on cgroup v1, and the prefix of a separate cgroup's name.
	sidecarName = "bulkhead-proxy"
	// minSidecarMemory and minSidecarTCP keep the proxy of a very small container working.
	minSidecarMemory = 32 << 20
	minSidecarTCP    = 16 << 20
)

// Sidecar says where a sandbox's proxy is charged: a host process that works for the workload, but is no part of it.
// It is stored in records, so its JSON form must not change. The zero value has no cgroup.
type Sidecar struct {
	// Shared has the directories of the container's own cgroup that the process joins.
	Shared []string `json:"shared,omitempty"`
	// Child is the directory of a cgroup inside the container's memory cgroup, on cgroup v1. Socket buffers do not count
	// toward memory.limit_in_bytes there. A limit on them in the container's own cgroup would bind the workload too.
	Child string `json:"child,omitempty"`

	// Name, Path and Systemd describe a separate cgroup, beside the container's. Path has the form of a cgroupsPath.
	Name    string `json:"name,omitempty"`
	Path    string `json:"path,omitempty"`
	Systemd bool   `json:"systemd,omitempty"`
}

// SidecarRequest describes the container that a sidecar works for.
type SidecarRequest struct {
	Instance backends.Instance
	// Pid is a process in the container's cgroup.
	Pid int
	// HostKernel is whether the workload's own processes are in that cgroup, as on runc.
	HostKernel bool
	// Separate asks for a separate cgroup in any case.
	Separate bool
	// Limits are for a separate cgroup. Only memory and CPU count.
	Limits limits.Limits
}

// PlanSidecar chooses a sidecar's cgroup, and creates nothing. memoryLimit is the lowest limit that the sidecar's memory
// will count toward, or 0 if there is none.
func PlanSidecar(r SidecarRequest) (s Sidecar, memoryLimit int64, err error) {
	container, err := Of(r.Pid)
	if err != nil {
		return s, 0, err
	}
	own, err := Of(os.Getpid())
	if err != nil {
		return s, 0, err
	}
	// A runtime that ignores the spec's cgroupsPath leaves its processes in the shim's cgroup, which other shims share.
	hasNoCgroup := container.dir("memory") == own.dir("memory")
	// On cgroup v2 a process is in one cgroup for all purposes. In the workload's, it would be frozen, signalled,
	// counted in pids and monitored together with the workload.
	separate := r.Separate || hasNoCgroup || (r.HostKernel && Unified())
	if !separate {
		return container.sharedSidecar(), container.memoryLimit(), nil
	}

	memoryLimit = container.parent().memoryLimit()
	if limit := sidecarLimits(r.Limits).Memory; limit > 0 && (memoryLimit == 0 || limit < memoryLimit) {
		memoryLimit = limit
	}
	return container.separateSidecar(&r.Instance, proc.Identify(r.Pid)), memoryLimit, nil
}

// sharedSidecar leaves out cgroup v1's devices, freezer and pids hierarchies, through which a container's processes are
// listed, signalled, frozen and counted.
func (g *Group) sharedSidecar() Sidecar {
	if Unified() {
		return Sidecar{Shared: []string{g.dir("")}}
	}
	var s Sidecar
	for _, controller := range []string{"cpu", "cpuacct"} {
		if _, enabled := g.paths[controller]; enabled {
			s.Shared = append(s.Shared, g.dir(controller))
		}
	}
	if _, enabled := g.paths["memory"]; enabled {
		s.Child = filepath.Join(g.dir("memory"), sidecarName)
	}
	return s
}

// separateSidecar names the cgroup after the container's process. A name made from the container's ID could be another
// container's, and cAdvisor would take a cgroup with the ID in its name for the container's own.
func (g *Group) separateSidecar(inst *backends.Instance, process proc.Identity) Sidecar {
	suffix := fmt.Sprintf("%d-%d", process.Pid, process.Started)
	if unit, ok := parseSystemdPath(Path(inst)); ok && inst.SystemdCgroup {
		return Sidecar{Name: suffix, Path: unit.slice + ":" + sidecarName + ":" + suffix, Systemd: true}
	}

	controller := "memory"
	if Unified() {
		controller = ""
	}
	name := sidecarName + "-" + suffix
	return Sidecar{Name: name, Path: filepath.Join("/", g.parent().paths[controller], name)}
}

func (g *Group) parent() *Group {
	parent := &Group{paths: map[string]string{}}
	for controller, path := range g.paths {
		parent.paths[controller] = filepath.Dir(path)
	}
	return parent
}

// memoryLimit returns the lowest memory limit of the cgroup and its ancestors, or 0 if they have none.
func (g *Group) memoryLimit() int64 {
	limit := g.limitReader().memory()
	if limit == unlimited {
		return 0
	}
	return int64(limit)
}

// sidecarLimits returns the limits of a separate cgroup, given those of its container. A sidecar gets no swap.
func sidecarLimits(container limits.Limits) limits.Limits {
	memory := container.Memory
	if memory > 0 {
		memory = max(memory, minSidecarMemory)
	}
	return limits.Limits{Memory: memory, MemoryAndSwap: memory, CPUQuota: container.CPUQuota, CPUPeriod: container.CPUPeriod}
}

func (s Sidecar) instance() *backends.Instance {
	return &backends.Instance{ID: s.Name, CgroupsPath: s.Path, SystemdCgroup: s.Systemd}
}

// Join creates the sidecar's cgroup if it needs one, and moves a process into it. Call SetLimits next.
func (s Sidecar) Join(pid int) error {
	if s.Path != "" {
		manager, err := Manager(s.instance(), &cgroups.Resources{})
		if err != nil {
			return err
		}
		return Join(manager, pid)
	}

	// Otherwise the OOM killer would pick the sidecar over many small processes, and so end the whole sandbox. A host that
	// is itself a container may not allow this.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("-999"), 0)

	for _, dir := range s.Shared {
		if err := cgroups.WriteCgroupProc(dir, pid); err != nil {
			return err
		}
		if readFile(dir, "cpu.shares") != "" || readFile(dir, "cpu.weight") != "" {
			prioritize(pid)
		}
	}
	if s.Child == "" {
		return nil
	}
	// Before Linux 5.11, a child counts toward its parent's limit only with this setting.
	if parent := filepath.Dir(s.Child); readFile(parent, "memory.use_hierarchy") == "0" {
		if err := cgroups.WriteFile(parent, "memory.use_hierarchy", "1"); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(s.Child, 0o755); err != nil {
		return err
	}
	return cgroups.WriteCgroupProc(s.Child, pid)
}

// prioritize lets a process run before the others in its CPU cgroup, so that a workload with many busy processes can delay
// neither its own traffic nor a revocation. The cgroup's quota and weight still hold for all of them together.
func prioritize(pid int) {
	const highestPriority = -20
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		if tid, err := strconv.Atoi(thread.Name()); err == nil {
			_ = syscall.Setpriority(syscall.PRIO_PROCESS, tid, highestPriority)
		}
	}
}

// Unthrottle moves a process that shares its container's CPU quota into the caller's CPU cgroup, until Join is called again.
// Hundreds of busy processes can overdraw a small quota so far that nothing in their cgroup runs for many seconds.
func (s Sidecar) Unthrottle(pid int) error {
	if len(s.Shared) == 0 {
		return nil
	}
	own, err := Of(os.Getpid())
	if err != nil {
		return err
	}
	return cgroups.WriteCgroupProc(own.dir("cpu"), pid)
}

// SetLimits brings the limits on a process that has joined in line with those of its container.
func (s Sidecar) SetLimits(pid int, container limits.Limits) error {
	group, err := Of(pid)
	if err != nil {
		return err
	}
	if s.Path != "" {
		want := sidecarLimits(container)
		if err := group.SetLimits(s.instance(), want); err != nil {
			return err
		}
		if err := group.VerifyLimits(want); err != nil {
			return err
		}
	}
	if Unified() || (s.Path == "" && s.Child == "") {
		return nil
	}
	return group.limitSocketBuffers()
}

// limitSocketBuffers sets cgroup v1's limit on TCP buffers to half the memory limit. The kernel charges only the sockets
// that are created or accepted after the first limit is set.
func (g *Group) limitSocketBuffers() error {
	const file = "memory.kmem.tcp.limit_in_bytes"
	dir := g.dir("memory")
	if _, err := os.Stat(filepath.Join(dir, file)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}

	if memory := g.memoryLimit(); memory > 0 {
		return cgroups.WriteFile(dir, file, strconv.FormatInt(max(memory/2, minSidecarTCP), 10))
	}
	// Any write turns the accounting on, which a sandbox with no limit need not pay for.
	if parseLimit(readFile(dir, file)) == unlimited {
		return nil
	}
	return cgroups.WriteFile(dir, file, "-1")
}

// Remove removes the cgroup that Join created. It is idempotent, and works after a Join that was interrupted.
func (s Sidecar) Remove() error {
	switch {
	case s.Path != "":
		// Remove stops the systemd unit, and Purge waits for the threads that are still exiting.
		removeErr := Remove(s.instance())
		return errors.Join(removeErr, Purge(s.Path, s.Name, s.Systemd))
	case s.Child != "":
		return purgeDir(s.Child)
	default:
		return nil
	}
}
