package cgroup

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

// Path returns the cgroup that Manager makes, in the form that a spec has.
func Path(inst *backends.Instance) string {
	if inst.SystemdCgroup {
		return cmp.Or(inst.CgroupsPath, ":bulkhead:"+inst.ID)
	}
	return cmp.Or(inst.CgroupsPath, "/"+inst.ID)
}

// Manager is for a backend that has no OCI runtime to make its cgroup. It sets
// no device rules: such a backend's processes are in a jail.
func Manager(inst *backends.Instance, resources *cgroups.Resources) (cgroups.Manager, error) {
	resources.SkipDevices = true
	if !inst.SystemdCgroup {
		return manager.New(&cgroups.Cgroup{Path: Path(inst), Resources: resources})
	}
	parts := strings.Split(Path(inst), ":")
	if len(parts) != 3 {
		return nil, fmt.Errorf("the cgroup path %s is not slice:prefix:name, as the systemd driver needs", inst.CgroupsPath)
	}
	return manager.New(&cgroups.Cgroup{Systemd: true, Parent: parts[0], ScopePrefix: parts[1], Name: parts[2], Resources: resources})
}

// Join makes a Manager's cgroup, with pid in it.
func Join(m cgroups.Manager, pid int) error {
	if err := m.Apply(pid); err != nil {
		return err
	}
	// On cgroup v1, Apply leaves out the devices controller, since there are no device rules.
	// Processes are listed and added by that one.
	dir := m.GetPaths()["devices"]
	if dir == "" {
		return nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return cgroups.WriteCgroupProc(dir, pid)
}

// Remove removes what a Manager made, unless someone else's processes are in it.
func Remove(inst *backends.Instance) error {
	m, err := Manager(inst, &cgroups.Resources{})
	if err != nil {
		return nil //nolint:nilerr // Then none was made.
	}
	// A Manager that was cut short has made only some of v1's folders, so Exists cannot tell.
	if pids, _ := m.GetAllPids(); len(pids) > 0 || inst.SystemdCgroup && !m.Exists() {
		return nil
	}
	return m.Destroy()
}

// CopyCPULimits copies to r the CPU limits that asked sets.
func CopyCPULimits(r *cgroups.Resources, asked *specs.LinuxResources) {
	if asked == nil || asked.CPU == nil {
		return
	}
	cpu := asked.CPU
	CopyLimit(&r.CpuShares, cpu.Shares)
	CopyLimit(&r.CpuQuota, cpu.Quota)
	CopyLimit(&r.CpuPeriod, cpu.Period)
	r.CpuWeight = cgroups.ConvertCPUSharesToCgroupV2Value(r.CpuShares)
	r.CpusetCpus, r.CpusetMems = cmp.Or(cpu.Cpus, r.CpusetCpus), cmp.Or(cpu.Mems, r.CpusetMems)
}

// CopyLimit sets limit if a spec does. Clients send zero for what they leave alone.
func CopyLimit[T int64 | uint64](limit, asked *T) {
	if asked != nil {
		*limit = cmp.Or(*asked, *limit)
	}
}

// Thaw lets a paused process die. Only v1 keeps SIGKILL from a frozen one.
func Thaw(process proc.Identity) {
	if Unified() || !process.Alive() {
		return
	}
	if g, err := Of(process.Pid); err == nil {
		_ = cgroups.WriteFile(g.dir("freezer"), "freezer.state", "THAWED")
	}
}
