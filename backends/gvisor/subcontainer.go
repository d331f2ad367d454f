package gvisor

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/log"
	"gvisor.dev/gvisor/pkg/shim/v1/runsccmd"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// member is a later container of a pod. It has no process of its own on the
// node, and the sandbox keeps its exit status until it is deleted.
type member struct {
	*container
	// stdio goes to runsc start, not to runsc create.
	stdio   backends.Stdio
	started atomic.Bool

	once sync.Once
	done chan struct{}
	exit backends.Exit
}

func createMember(ctx context.Context, c *container, req *backends.CreateRequest) (backends.Container, error) {
	if err := c.create(ctx, backends.Stdio{}, req.Decision.Spec.Process.Terminal, ""); err != nil {
		return nil, err
	}
	c.oom = c.sandbox.cgroup.WatchOOM()
	return &member{container: c, stdio: req.Stdio, done: make(chan struct{})}, nil
}

func (m *member) end(status int, reason string) {
	m.once.Do(func() {
		m.exit = backends.Exit{Status: status, At: time.Now(), Reason: reason}
		close(m.done)
	})
}

// endWithSandbox ends a container whose own status was lost with the sandbox.
func (m *member) endWithSandbox() {
	var reason string
	select {
	case <-m.sandbox.Done():
		reason = m.sandbox.reason()
	case <-time.After(exitLag):
	}
	m.end(backends.Killed, cmp.Or(reason, "its sandbox ended"))
}

func (m *member) ended() bool {
	select {
	case <-m.done:
		return true
	default:
		return m.sandbox.Ended()
	}
}

func (m *member) Start(ctx context.Context) error {
	m.announce(m.first, 0)
	if err := m.start(ctx, m.stdio); err != nil {
		return err
	}
	m.started.Store(true)
	go func() {
		status, err := m.runsc.Wait(context.WithoutCancel(ctx), m.inst.ID)
		if err != nil {
			log.G(ctx).WithError(err).Debug("the sandbox ended before its container")
			m.endWithSandbox()
			return
		}
		m.end(status, "")
	}()
	return nil
}

func (m *member) Wait() backends.Exit {
	select {
	case <-m.done:
	case <-m.sandbox.Done():
		if m.started.Load() {
			<-m.done // runsc wait may hold a true status
		}
		m.endWithSandbox()
	}
	return m.finish(m.exit, false)
}

func (m *member) Signal(ctx context.Context, sig syscall.Signal) error {
	if m.ended() {
		return os.ErrProcessDone
	}
	return m.signal(ctx, sig, false)
}

func (m *member) SignalAll(ctx context.Context, sig syscall.Signal) error {
	if m.sandbox.Ended() {
		return nil
	}
	if err := m.signal(ctx, sig, true); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

func (m *member) signal(ctx context.Context, sig syscall.Signal, all bool) error {
	if !m.started.Load() {
		// There is no process yet. Deleting the container removes the rest.
		if sig == syscall.SIGKILL || sig == syscall.SIGTERM {
			m.end(128+int(sig), "")
		}
		return nil
	}
	if sig == syscall.SIGKILL {
		if err := m.Resume(ctx); err != nil {
			return err
		}
	}
	return m.kill(ctx, sig, runsccmd.KillOpts{All: all}, m.done)
}
