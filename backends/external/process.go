package external

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// oomEventTimeout is how long the exit of an init that was killed by SIGKILL waits for a possible OOM event.
const oomEventTimeout = time.Second

// process is a container's init or one of its execs.
type process struct {
	container *container
	// execID is empty for init, as in the task API.
	execID string
	pid    int
	relay  *stdioRelay
	exited atomic.Bool
}

func (p *process) isInit() bool { return p.execID == "" }

// start has the external shim start the process, and returns its PID.
func (p *process) start(ctx context.Context) (int, error) {
	c := p.container
	var resp taskapi.StartResponse
	err := c.shim.call(ctx, "Start", &taskapi.StartRequest{ID: c.inst.ID, ExecID: p.execID}, &resp)

	// This is done after a failure too, so that the output FIFOs can reach EOF.
	p.relay.shimConnected(p.closeStdin)
	return int(resp.GetPid()), err
}

// closeStdin tells the external shim that the input is complete.
func (p *process) closeStdin() {
	c := p.container
	c.shim.callBestEffort("CloseIO", &taskapi.CloseIORequest{ID: c.inst.ID, ExecID: p.execID, Stdin: true})
}

// deleteExec has the external shim forget an exec.
func (p *process) deleteExec() {
	c := p.container
	c.shim.callBestEffort("Delete", &taskapi.DeleteRequest{ID: c.inst.ID, ExecID: p.execID})
}

func (p *process) Pid() int          { return p.pid }
func (p *process) Console() *os.File { return p.relay.console }

func (p *process) Resize(ctx context.Context, width, height uint16) error {
	c := p.container
	req := &taskapi.ResizePtyRequest{ID: c.inst.ID, ExecID: p.execID, Width: uint32(width), Height: uint32(height)}
	return c.shim.call(ctx, "ResizePty", req, nil)
}

func (p *process) Signal(ctx context.Context, sig syscall.Signal) error {
	return p.kill(ctx, sig, false)
}

// kill signals the process, or with all every process of its container.
func (p *process) kill(ctx context.Context, sig syscall.Signal, all bool) error {
	if sig == syscall.SIGKILL && p.isInit() {
		time.AfterFunc(hungShimTimeout, func() { p.killShimUnlessExited(ctx) })
	}

	c := p.container
	req := &taskapi.KillRequest{
		ID:     c.inst.ID,
		ExecID: p.execID,
		Signal: uint32(sig), //nolint:gosec // The task service received it as a uint32.
		All:    all,
	}
	err := c.shim.call(ctx, "Kill", req, nil)
	if errdefs.IsNotFound(err) || errors.Is(err, ttrpc.ErrClosed) {
		return os.ErrProcessDone
	}
	return err
}

// killShimUnlessExited kills an external shim that has failed to kill init. Wait then sees the connection close, and
// cleans up.
func (p *process) killShimUnlessExited(ctx context.Context) {
	if p.exited.Load() {
		return
	}
	if err := killShim(p.container.dir); err != nil {
		log.G(ctx).WithError(err).Warn("could not kill the other shim")
	}
}

func (p *process) Wait() backends.Exit {
	exit := p.waitForExit()
	p.relay.drain()
	if !p.isInit() {
		go p.deleteExec()
	}
	return exit
}

func (p *process) waitForExit() backends.Exit {
	c := p.container
	var resp taskapi.WaitResponse
	err := c.shim.call(context.Background(), "Wait", &taskapi.WaitRequest{ID: c.inst.ID, ExecID: p.execID}, &resp)
	p.exited.Store(true)

	if err != nil {
		// The container's processes outlive their shim, and must be gone before their exit is reported.
		c.lostShimOnce.Do(func() {
			ctx, cancel := context.WithTimeout(context.Background(), backgroundCallTimeout)
			defer cancel()
			_ = runDeleteAction(ctx, c.dir, &c.inst)
		})
		return backends.Exit{Status: backends.Killed, At: time.Now(), Reason: "the backend's shim was lost"}
	}

	exit := backends.Exit{Status: int(resp.GetExitStatus()), At: resp.GetExitedAt().AsTime()}
	if p.isInit() && exit.Status == backends.Killed {
		// Events come over another connection. Once the exit event is here, an OOM event would be too.
		select {
		case <-c.exitEvent:
		case <-time.After(oomEventTimeout):
		}
	}
	return exit
}
