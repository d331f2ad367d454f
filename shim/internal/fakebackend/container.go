package fakebackend

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"syscall"

	cgroupstats "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// FirstExecPid is the PID of a container's first exec. It is above the kernel's limit, so no real process has it.
const FirstExecPid = 1 << 23

// Container implements backends.Container. Its execs do not end with init, so that a test can choose the order.
type Container struct {
	*Process
	// Request is what the container was created from.
	Request *backends.CreateRequest
	oom     chan struct{}

	mu     sync.Mutex
	execs  []*Process
	limits limits.Limits
}

// Start implements backends.Container.
func (c *Container) Start(ctx context.Context) error {
	return c.backend.call(ctx, "Start", c.containerID)
}

// Exec implements backends.Container.
func (c *Container) Exec(ctx context.Context, _ *specs.Process, _ backends.Stdio) (backends.Process, error) {
	if err := c.backend.call(ctx, "Exec", c.containerID); err != nil {
		return nil, err
	}
	if c.HasExited() {
		return nil, errors.New("init has exited")
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	exec := newProcess(c.backend, c.containerID, FirstExecPid+len(c.execs))
	c.execs = append(c.execs, exec)
	return exec, nil
}

// Execs returns the execs in the order in which they were started.
func (c *Container) Execs() []*Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.execs)
}

// SignalAll implements backends.Container.
func (c *Container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	if err := c.backend.call(ctx, "SignalAll", c.containerID); err != nil {
		return err
	}
	c.exitAll(128 + int(sig))
	return nil
}

func (c *Container) killAll() {
	c.exitAll(backends.Killed)
}

func (c *Container) exitAll(status int) {
	for _, exec := range c.Execs() {
		exec.Exit(status)
	}
	c.Exit(status)
}

// Pause implements backends.Container.
func (c *Container) Pause(ctx context.Context) error {
	return c.backend.call(ctx, "Pause", c.containerID)
}

// Resume implements backends.Container.
func (c *Container) Resume(ctx context.Context) error {
	return c.backend.call(ctx, "Resume", c.containerID)
}

// Update implements backends.Container.
func (c *Container) Update(ctx context.Context, _ *specs.LinuxResources) error {
	return c.backend.call(ctx, "Update", c.containerID)
}

// EnforceLimits implements limits.Enforcer.
func (c *Container) EnforceLimits(want limits.Limits) error {
	if err := c.backend.call(context.Background(), "EnforceLimits", c.containerID); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.limits = want
	return nil
}

// Limits returns the limits that were last enforced.
func (c *Container) Limits() limits.Limits {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.limits
}

// Pids implements backends.Container.
func (c *Container) Pids(ctx context.Context) ([]int, error) {
	if err := c.backend.call(ctx, "Pids", c.containerID); err != nil {
		return nil, err
	}
	var pids []int
	for _, p := range append(c.Execs(), c.Process) {
		if !p.HasExited() {
			pids = append(pids, p.Pid())
		}
	}
	return pids, nil
}

// Stats implements backends.Container. It reports only the number of processes.
func (c *Container) Stats(ctx context.Context) (proto.Message, error) {
	if err := c.backend.call(ctx, "Stats", c.containerID); err != nil {
		return nil, err
	}
	return &cgroupstats.Metrics{Pids: &cgroupstats.PidsStat{Current: uint64(len(c.Execs())) + 1}}, nil
}

// Spent implements backends.Container.
func (c *Container) Spent() backends.ResourceUsage {
	return backends.ResourceUsage{}
}

// OOM implements backends.Container.
func (c *Container) OOM() <-chan struct{} {
	return c.oom
}

// ReportOOM reports an OOM kill. The test then ends whichever process it was.
func (c *Container) ReportOOM() {
	c.oom <- struct{}{}
}

// dialingContainer is a Container with its own network stack, in which nothing listens.
type dialingContainer struct {
	*Container
}

func (dialingContainer) Dial(context.Context, uint16) (net.Conn, error) {
	return nil, syscall.ECONNREFUSED
}
