package agent

import (
	"context"
	"fmt"
	"os"
	"syscall"

	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// process is a container's init, or an exec.
type process struct {
	container *container
	pid       int
	handle    *os.Process
	stdio     *stdio

	// exited is closed once status is set.
	exited chan struct{}
	status int
}

func (a *Agent) startProcess(
	ctx context.Context, c *container, spec *specs.Process, keys protocol.Stdio, isInit bool,
) (*process, error) {
	stdio, err := openStdio(ctx, &a.streams, keys)
	if err != nil {
		return nil, err
	}
	undo := cleanup.Make(stdio.close)
	defer undo.Clean()

	config, err := toLibcontainerProcess(spec)
	if err != nil {
		return nil, err
	}
	config.Init = isInit
	if err := stdio.attach(config, spec.Terminal); err != nil {
		return nil, err
	}

	p := &process{container: c, stdio: stdio, exited: make(chan struct{})}
	p.pid, err = a.reaper.startProcess(c.Container, config, func(status int) {
		p.status = status
		close(p.exited)
	})
	if err != nil {
		return nil, err
	}
	if err := stdio.startCopying(p.exited); err != nil {
		return nil, err
	}
	undo.Release()

	p.handle, _ = os.FindProcess(p.pid) // It never fails on Linux.
	return p, nil
}

var rlimits = map[string]int{
	"RLIMIT_AS":         unix.RLIMIT_AS,
	"RLIMIT_CORE":       unix.RLIMIT_CORE,
	"RLIMIT_CPU":        unix.RLIMIT_CPU,
	"RLIMIT_DATA":       unix.RLIMIT_DATA,
	"RLIMIT_FSIZE":      unix.RLIMIT_FSIZE,
	"RLIMIT_LOCKS":      unix.RLIMIT_LOCKS,
	"RLIMIT_MEMLOCK":    unix.RLIMIT_MEMLOCK,
	"RLIMIT_MSGQUEUE":   unix.RLIMIT_MSGQUEUE,
	"RLIMIT_NICE":       unix.RLIMIT_NICE,
	"RLIMIT_NOFILE":     unix.RLIMIT_NOFILE,
	"RLIMIT_NPROC":      unix.RLIMIT_NPROC,
	"RLIMIT_RSS":        unix.RLIMIT_RSS,
	"RLIMIT_RTPRIO":     unix.RLIMIT_RTPRIO,
	"RLIMIT_RTTIME":     unix.RLIMIT_RTTIME,
	"RLIMIT_SIGPENDING": unix.RLIMIT_SIGPENDING,
	"RLIMIT_STACK":      unix.RLIMIT_STACK,
}

// toLibcontainerProcess leaves out the AppArmor profile, the SELinux label and the CPU affinity, which refer to the host.
func toLibcontainerProcess(spec *specs.Process) (*libcontainer.Process, error) {
	p := &libcontainer.Process{
		Args:            spec.Args,
		Env:             spec.Env,
		Cwd:             spec.Cwd,
		UID:             int(spec.User.UID),
		GID:             int(spec.User.GID),
		NoNewPrivileges: &spec.NoNewPrivileges,
		Scheduler:       spec.Scheduler,
		IOPriority:      spec.IOPriority,
	}
	for _, gid := range spec.User.AdditionalGids {
		p.AdditionalGroups = append(p.AdditionalGroups, int(gid))
	}
	if c := spec.Capabilities; c != nil {
		p.Capabilities = &configs.Capabilities{
			Bounding:    c.Bounding,
			Effective:   c.Effective,
			Inheritable: c.Inheritable,
			Permitted:   c.Permitted,
			Ambient:     c.Ambient,
		}
	}
	if size := spec.ConsoleSize; size != nil {
		p.ConsoleWidth = uint16(size.Width)   //nolint:gosec // A truncated size is harmless.
		p.ConsoleHeight = uint16(size.Height) //nolint:gosec // A truncated size is harmless.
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

func (a *Agent) exec(ctx context.Context, r protocol.ExecRequest) error {
	c, err := a.container(r.Container)
	if err != nil {
		return err
	}
	p, err := a.startProcess(ctx, c, r.Spec, r.Stdio, false)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.processes[r.Key] = p
	return nil
}

func (a *Agent) wait(ctx context.Context, key protocol.Key) (protocol.Exit, error) {
	p, err := a.process(key)
	if err != nil {
		return protocol.Exit{}, err
	}
	select {
	case <-p.exited:
	case <-ctx.Done():
		return protocol.Exit{}, ctx.Err()
	}

	// finish removes init's key.
	if p != p.container.init {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.processes, key)
	}
	return protocol.Exit{Status: uint8(p.status), OOM: p.container.oom.Check()}, nil //nolint:gosec // A status is a byte.
}

func (a *Agent) signal(_ context.Context, r protocol.SignalRequest) error {
	p, err := a.process(r.Process)
	if err != nil {
		return err
	}
	sig := syscall.Signal(r.Signal)
	if r.All {
		return p.container.signalAll(sig)
	}
	// A paused container need not be thawed first, because cgroup v2's freezer lets SIGKILL through.
	return p.handle.Signal(sig)
}

func (a *Agent) resize(_ context.Context, r protocol.ResizeRequest) error {
	p, err := a.process(r.Process)
	if err != nil {
		return err
	}
	return terminal.Resize(p.stdio.console, r.Width, r.Height)
}
