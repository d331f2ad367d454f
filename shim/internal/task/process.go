package task

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// A process goes from created to running, back and forth between running and paused, and from any status to stopped.
const (
	created = tasktypes.Status_CREATED
	running = tasktypes.Status_RUNNING
	paused  = tasktypes.Status_PAUSED
	stopped = tasktypes.Status_STOPPED
)

// operation is a request that is legal only in some statuses.
type operation struct {
	// verb completes the sentence "cannot ... a stopped process".
	verb      string
	allowedIn []tasktypes.Status
}

var (
	opStart  = operation{"start", []tasktypes.Status{created}}
	opPause  = operation{"pause", []tasktypes.Status{running}}
	opResume = operation{"resume", []tasktypes.Status{paused}}
	opUpdate = operation{"update", []tasktypes.Status{created, running, paused}}
	opExec   = operation{"exec in", []tasktypes.Status{created, running}}
	opDelete = operation{"delete", []tasktypes.Status{created, stopped}}
)

// process is a container's init, or an exec.
type process struct {
	// execID is empty for init.
	execID string
	// streams holds the stdio paths as the client gave them.
	streams stdio.Config
	// admitted is set for an exec, before Exec releases the transition lock.
	admitted sandbox.AdmittedExec

	// transition is the transition lock. It is held across each change of status and the event that reports it.
	// A short-lived process can exit before Start has returned. Its exit then waits for this lock, so the exit event
	// follows the start event. It is a channel so that a request can stop waiting at its deadline.
	transition chan struct{}
	// done is closed when the status becomes stopped.
	done chan struct{}

	// mu guards the fields below. It is never held across a call to the backend, so State, Kill and Wait work even
	// while another request hangs.
	mu          sync.Mutex
	current     processState
	stdinClosed bool
}

// processState is a copy of a process's state at one moment.
type processState struct {
	status tasktypes.Status
	// handle and io are nil for an exec that has not started.
	handle backends.Process
	io     *stdio.IO
	exit   backends.Exit
}

func (s processState) pid() uint32 {
	if s.handle == nil {
		return 0
	}
	return toUint32(s.handle.Pid())
}

func (s processState) exitStatus() uint32 {
	return toUint32(s.exit.Status)
}

func (s processState) exitedAt() *timestamppb.Timestamp {
	return timestamppb.New(s.exit.At)
}

func newProcess(execID string, streams stdio.Config) *process {
	return &process{
		execID:     execID,
		streams:    streams,
		transition: make(chan struct{}, 1),
		done:       make(chan struct{}),
		current:    processState{status: created},
	}
}

// lock takes the transition lock, however long that takes.
func (p *process) lock() {
	p.transition <- struct{}{}
}

// lockFor takes the transition lock if op is legal by then. If it succeeds, the caller must call unlock.
func (p *process) lockFor(ctx context.Context, op operation) error {
	select {
	case p.transition <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := p.checkAllowed(op); err != nil {
		p.unlock()
		return err
	}
	return nil
}

func (p *process) unlock() {
	<-p.transition
}

func (p *process) checkAllowed(op operation) error {
	status := p.state().status
	if slices.Contains(op.allowedIn, status) {
		return nil
	}
	return fmt.Errorf("cannot %s a %s process: %w", op.verb, strings.ToLower(status.String()), errdefs.ErrFailedPrecondition)
}

func (p *process) state() processState {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}

// setStatus changes the status to running or paused. The caller must hold the transition lock.
func (p *process) setStatus(status tasktypes.Status) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.current.status = status
}

// setStopped changes the status to stopped, and wakes every Wait. The caller must hold the transition lock.
func (p *process) setStopped(exit backends.Exit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.current.status = stopped
	p.current.exit = exit
	close(p.done)
}

// attach stores the backend's process, and connects its terminal to the client.
func (p *process) attach(handle backends.Process, io *stdio.IO) {
	io.AttachConsole(handle.Console())

	p.mu.Lock()
	defer p.mu.Unlock()
	p.current.handle = handle
	p.current.io = io
	if p.stdinClosed {
		io.CloseStdin()
	}
}

// closeStdin ends the process's input. For an exec that has not started, it takes effect in attach.
func (p *process) closeStdin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stdinClosed = true
	if p.current.io != nil {
		p.current.io.CloseStdin()
	}
}

// waitStopped returns when the status is stopped, or with ctx's error.
func (p *process) waitStopped(ctx context.Context) error {
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// neverRan returns the exit of a process that could not be started.
func neverRan() backends.Exit {
	return backends.Exit{Status: sandbox.StatusNeverRan, At: time.Now()}
}
