package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	_ "github.com/opencontainers/cgroups/devices" // without it, no device rule is enforced
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
)

type container struct {
	*libcontainer.Container
	first  *process
	files  *files
	cgroup *cgroup.Group
	oom    *cgroup.OOMWatch
	events events
	// limits is held to change them.
	limits sync.Mutex
}

func (a *Agent) run(ctx context.Context, r wire.Container) (err error) {
	name := fmt.Sprint("c", r.Key)
	c := &container{}
	if c.files, err = a.mountFiles(ctx, name, &r); err != nil {
		return err
	}
	undo := cleanup.Make(func() { _ = c.files.remove() })
	defer undo.Clean()
	if err := errors.Join(a.joinPod(&r), applyNetworkSysctls(r.Spec.Linux.Sysctl)); err != nil {
		return err
	}
	if c.events, err = a.sendEvents(ctx, &r, c.files.dir); err != nil {
		return err
	}
	undo.Add(c.events.stop)
	r.Spec.Linux.CgroupsPath = filepath.Join("/", a.Cgroup, name)
	config, err := specconv.CreateLibcontainerConfig(&specconv.CreateOpts{CgroupName: name, Spec: r.Spec})
	if err != nil {
		return err
	}
	if c.Container, err = libcontainer.Create(filepath.Join(a.Dir, "state"), name, config); err != nil {
		return err
	}
	undo.Add(func() { _ = c.Destroy() })
	if c.first, err = a.start(ctx, c, r.Spec.Process, r.Stdio, true); err != nil {
		return err
	}
	if c.cgroup, err = cgroup.Of(c.first.pid); err != nil {
		return err
	}
	if err := c.events.Attach(c.first.pid); err != nil {
		return err
	}
	c.oom = c.cgroup.WatchOOM()
	undo.Add(c.oom.Close)
	if err := c.Exec(); err != nil {
		return err
	}
	undo.Release()
	if cgroup.Unified() {
		go c.endThrashing()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.containers[r.Key], a.processes[r.Key] = c, c.first
	return nil
}

// joinPod points the namespaces that the spec joins at those of the pod's first container.
func (a *Agent) joinPod(r *wire.Container) error {
	for i, ns := range r.Spec.Linux.Namespaces {
		if ns.Path == "" {
			continue
		}
		pod, err := a.container(r.Pod)
		if err != nil {
			return errors.New("the pod's first container has ended")
		}
		r.Spec.Linux.Namespaces[i].Path = fmt.Sprintf("/proc/%d/ns/%s", pod.first.pid, ns.Type)
	}
	return nil
}

// applyNetworkSysctls takes them out of the spec. Every container has the
// guest's own network, where libcontainer will not set them.
func applyNetworkSysctls(sysctls map[string]string) error {
	for key, value := range sysctls {
		path := key
		if strings.HasPrefix(key, "net.") {
			path = strings.ReplaceAll(key, ".", "/")
		}
		if strings.HasPrefix(path, "net/") {
			if err := os.WriteFile("/proc/sys/"+path, []byte(value), 0); err != nil {
				return err
			}
			delete(sysctls, key)
		}
	}
	return nil
}

func (c *container) signalAll(sig syscall.Signal) error {
	pids, err := c.cgroup.Pids()
	for _, pid := range pids {
		_ = syscall.Kill(pid, sig)
	}
	return err
}

func (a *Agent) freeze(_ context.Context, r wire.Freezing) error {
	c, err := a.container(r.Container)
	switch {
	case err != nil:
		return err
	case r.Frozen:
		return c.Pause()
	}
	return c.Resume()
}

func (a *Agent) update(_ context.Context, r wire.Resources) error {
	c, err := a.container(r.Container)
	if err != nil {
		return err
	}
	asked, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{Spec: &specs.Spec{Linux: &specs.Linux{Resources: r.Limits}}}, nil)
	if err != nil {
		return err
	}
	c.limits.Lock()
	defer c.limits.Unlock()
	config := c.Config()
	config.Cgroups = new(*config.Cgroups)
	now, want := *config.Cgroups.Resources, asked.Resources
	now.Memory, now.MemoryReservation = cmp.Or(want.Memory, now.Memory), cmp.Or(want.MemoryReservation, now.MemoryReservation)
	now.CpuShares, now.CpuWeight = cmp.Or(want.CpuShares, now.CpuShares), cmp.Or(want.CpuWeight, now.CpuWeight)
	now.CpuQuota, now.CpuPeriod = cmp.Or(want.CpuQuota, now.CpuQuota), cmp.Or(want.CpuPeriod, now.CpuPeriod)
	now.PidsLimit = cmp.Or(want.PidsLimit, now.PidsLimit)
	config.Cgroups.Resources = &now
	return c.Set(config)
}

func (a *Agent) stats(_ context.Context, key wire.Key) (wire.Usage, error) {
	c, err := a.container(key)
	if err != nil {
		return wire.Usage{}, err
	}
	stats, err := c.Stats()
	if err != nil {
		return wire.Usage{}, err
	}
	memory, cpu, pids := stats.CgroupStats.MemoryStats, stats.CgroupStats.CpuStats.CpuUsage, stats.CgroupStats.PidsStats
	return wire.Usage{
		Memory: memory.Usage.Usage, MemoryLimit: memory.Usage.Limit, Cache: memory.Cache, InactiveCache: memory.Stats["inactive_file"],
		CPU: cpu.TotalUsage, UserCPU: cpu.UsageInUsermode, KernelCPU: cpu.UsageInKernelmode, Pids: pids.Current, PidsLimit: pids.Limit,
	}, nil
}

func (a *Agent) waitOOM(ctx context.Context, key wire.Key) (bool, error) {
	c, err := a.container(key)
	if err != nil {
		return false, err
	}
	select {
	case <-c.oom.Kills():
		return true, nil
	case <-c.first.done:
	case <-ctx.Done():
	}
	return false, nil
}

func (a *Agent) finish(ctx context.Context, key wire.Key) error {
	c, err := a.container(key)
	if err != nil {
		return err
	}
	// Nothing may still write to the layer when it is copied.
	for pids, _ := c.cgroup.Pids(); len(pids) > 0 && ctx.Err() == nil; pids, _ = c.cgroup.Pids() {
		_ = c.signalAll(syscall.SIGKILL)
		time.Sleep(5 * time.Millisecond)
	}
	a.mu.Lock()
	delete(a.containers, key)
	delete(a.processes, key)
	a.mu.Unlock()
	c.oom.Close()
	c.events.stop()
	return errors.Join(c.Destroy(), c.files.writeBack(), c.files.remove())
}
