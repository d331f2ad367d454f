package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
)

// process is a container's first process, or an exec.
type process struct {
	container *container
	pid       int
	handle    *os.Process
	stdio     *stdio
	done      chan struct{}
	status    int
}

func (a *Agent) start(ctx context.Context, c *container, spec *specs.Process, keys wire.Stdio, first bool) (_ *process, err error) {
	p := &process{container: c, done: make(chan struct{})}
	if p.stdio, err = openStdio(ctx, &a.streams, keys); err != nil {
		return nil, err
	}
	launched, err := convert(spec)
	if err == nil {
		launched.Init = first
		err = p.stdio.give(launched, spec.Terminal)
	}
	if err == nil {
		p.pid, err = a.reaper.launch(c.Container, launched, func(status int) {
			p.status = status
			close(p.done)
		})
	}
	if err = errors.Join(err, p.stdio.connect(err == nil, p.done)); err != nil {
		return nil, err
	}
	p.handle, _ = os.FindProcess(p.pid) // It never fails on Linux.
	return p, nil
}

var rlimits = map[string]int{
	"RLIMIT_AS": unix.RLIMIT_AS, "RLIMIT_CORE": unix.RLIMIT_CORE, "RLIMIT_CPU": unix.RLIMIT_CPU, "RLIMIT_DATA": unix.RLIMIT_DATA,
	"RLIMIT_FSIZE": unix.RLIMIT_FSIZE, "RLIMIT_LOCKS": unix.RLIMIT_LOCKS, "RLIMIT_MEMLOCK": unix.RLIMIT_MEMLOCK,
	"RLIMIT_MSGQUEUE": unix.RLIMIT_MSGQUEUE, "RLIMIT_NICE": unix.RLIMIT_NICE, "RLIMIT_NOFILE": unix.RLIMIT_NOFILE,
	"RLIMIT_NPROC": unix.RLIMIT_NPROC, "RLIMIT_RSS": unix.RLIMIT_RSS, "RLIMIT_RTPRIO": unix.RLIMIT_RTPRIO,
	"RLIMIT_RTTIME": unix.RLIMIT_RTTIME, "RLIMIT_SIGPENDING": unix.RLIMIT_SIGPENDING, "RLIMIT_STACK": unix.RLIMIT_STACK,
}

// convert leaves out security labels and CPU affinity, which are in the node's terms.
func convert(spec *specs.Process) (*libcontainer.Process, error) {
	p := &libcontainer.Process{
		Args: spec.Args, Env: spec.Env, Cwd: spec.Cwd, UID: int(spec.User.UID), GID: int(spec.User.GID),
		NoNewPrivileges: &spec.NoNewPrivileges, Scheduler: spec.Scheduler, IOPriority: spec.IOPriority,
	}
	for _, gid := range spec.User.AdditionalGids {
		p.AdditionalGroups = append(p.AdditionalGroups, int(gid))
	}
	if c := spec.Capabilities; c != nil {
		p.Capabilities = &configs.Capabilities{Bounding: c.Bounding, Effective: c.Effective, Inheritable: c.Inheritable, Permitted: c.Permitted, Ambient: c.Ambient}
	}
	if size := spec.ConsoleSize; size != nil {
		p.ConsoleWidth, p.ConsoleHeight = uint16(size.Width), uint16(size.Height) //nolint:gosec // A wrong size harms no one.
	}
	for _, limit := range spec.Rlimits {
		resource, known := rlimits[limit.Type]
		if !known {
			return nil, fmt.Errorf("unknown rlimit %s", limit.Type)
		}
		p.Rlimits = append(p.Rlimits, configs.Rlimit{Type: resource, Soft: limit.Soft, Hard: limit.Hard})
	}
	return p, nil
}

func (a *Agent) exec(ctx context.Context, r wire.Process) error {
	c, err := a.container(r.Container)
	if err != nil {
		return err
	}
	p, err := a.start(ctx, c, r.Spec, r.Stdio, false)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.processes[r.Key] = p
	return nil
}

func (a *Agent) wait(ctx context.Context, key wire.Key) (wire.Exit, error) {
	p, err := a.process(key)
	if err != nil {
		return wire.Exit{}, err
	}
	select {
	case <-p.done:
	case <-ctx.Done():
		return wire.Exit{}, ctx.Err()
	}
	if p != p.container.first {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.processes, key)
	}
	return wire.Exit{Status: uint8(p.status), OOM: p.container.oom.Check()}, nil //nolint:gosec // A status is a byte.
}

func (a *Agent) signal(_ context.Context, r wire.Signalling) error {
	p, err := a.process(r.Process)
	if err != nil {
		return err
	}
	sig := syscall.Signal(r.Signal)
	if r.All {
		return p.container.signalAll(sig)
	}
	// A frozen process in cgroup v2 does die of SIGKILL.
	return p.handle.Signal(sig)
}

func (a *Agent) resize(_ context.Context, r wire.Size) error {
	p, err := a.process(r.Process)
	if err != nil {
		return err
	}
	return child.Resize(p.stdio.console, r.Width, r.Height)
}
