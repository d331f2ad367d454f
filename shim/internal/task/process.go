package task

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

type status = tasktypes.Status

const (
	created = tasktypes.Status_CREATED
	running = tasktypes.Status_RUNNING
	paused  = tasktypes.Status_PAUSED
	stopped = tasktypes.Status_STOPPED
)

// allowedIn has the states in which each request is legal. A process goes from
// created to running, between running and paused, and from any state to stopped.
var allowedIn = map[string][]status{
	"start":   {created},
	"pause":   {running},
	"resume":  {paused},
	"update":  {created, running, paused},
	"exec in": {created, running},
	"delete":  {created, stopped},
}

func statusName(s status) string { return strings.ToLower(s.String()) }

// errFinished is in the words that Docker and CRI take to mean that a kill is not needed.
var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

// process is a container's first process, or an exec.
type process struct {
	// execID and spec are set for an exec.
	execID string
	spec   *specs.Process
	// paths is the stdio as the client named it, and checked as it is opened.
	paths, checked stdio.Config

	// turn is held across each change of state and the event that tells of it.
	// A short process can end before Start returns; its exit then waits here,
	// so that the exit event follows the start event.
	turn chan struct{}
	// done is closed when the process has stopped.
	done chan struct{}

	// mu is never held across a call, so State, Kill and Wait work whatever hangs.
	mu          sync.Mutex
	status      status
	handle      backends.Process
	io          *stdio.IO
	exit        backends.Exit
	stdinClosed bool
}

func newProcess(paths stdio.Config) *process {
	return &process{paths: paths, status: created, turn: make(chan struct{}, 1), done: make(chan struct{})}
}

// begin takes the turn for a request, if it is legal. The caller must call end.
func (p *process) begin(ctx context.Context, request string) error {
	select {
	case p.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := p.allows(request); err != nil {
		p.end()
		return err
	}
	return nil
}

func (p *process) end() { <-p.turn }

func (p *process) allows(request string) error {
	if current := p.snapshot().status; !slices.Contains(allowedIn[request], current) {
		return fmt.Errorf("cannot %s a %s process: %w", request, statusName(current), errdefs.ErrFailedPrecondition)
	}
	return nil
}

func (p *process) set(s status) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.status = s
}

// attach gives the process what the backend made for it.
func (p *process) attach(handle backends.Process, io *stdio.IO) {
	io.Attach(handle.Console())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handle, p.io = handle, io
	if p.stdinClosed {
		io.CloseStdin()
	}
}

func (p *process) stop(exit backends.Exit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.status, p.exit = stopped, exit
	close(p.done)
}

// closeStdin is remembered for an exec that has not started.
func (p *process) closeStdin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stdinClosed = true; p.io != nil {
		p.io.CloseStdin()
	}
}

// snapshot is a process at one moment.
type snapshot struct {
	status     status
	handle     backends.Process
	io         *stdio.IO
	pid        uint32
	exitStatus uint32
	exitedAt   *timestamppb.Timestamp
}

func (p *process) snapshot() snapshot {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := snapshot{status: p.status, handle: p.handle, io: p.io, exitStatus: wire(p.exit.Status), exitedAt: timestamppb.New(p.exit.At)}
	if p.handle != nil {
		s.pid = wire(p.handle.Pid())
	}
	return s
}

// awaitStop waits a while for the process to stop.
func (p *process) awaitStop(ctx context.Context, patience time.Duration) bool {
	select {
	case <-p.done:
		return true
	case <-ctx.Done():
	case <-time.After(patience):
	}
	return false
}

func finishedIfDone(err error) error {
	if errors.Is(err, os.ErrProcessDone) {
		return errFinished
	}
	return err
}
