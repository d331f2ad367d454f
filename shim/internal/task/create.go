package task

import (
	"context"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// Create admits a container, and has its backend create it. If Create fails, only the audit records are left.
func (s *Service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	// Both become directory names.
	for _, name := range []string{r.GetID(), s.config.Sandboxes.Namespace()} {
		if err := identifiers.Validate(name); err != nil {
			return nil, err
		}
	}
	if err := s.reserveID(r.GetID()); err != nil {
		return nil, err
	}
	undo := cleanup.Make(func() { s.removeContainer(r.GetID()) })
	defer undo.Clean()

	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()

	sandboxed, err := s.config.Sandboxes.Admit(ctx, r)
	if err != nil {
		return nil, err
	}
	undo.Add(func() { sandboxed.Abandon(ctx) })

	io, err := stdio.Open(ctx, sandboxed.Stdio())
	if err != nil {
		return nil, err
	}
	undo.Add(io.Close)

	if err := sandboxed.Create(ctx, io.ProcessEnds()); err != nil {
		return nil, err
	}
	undo.Release()

	c := s.newContainer(r, sandboxed)
	c.init.attach(sandboxed.Handle(), io)
	pid := c.init.state().pid()

	// No other request can find the container yet, so this event is its first.
	s.config.Events.Publish(topicCreate, createEvent(r, pid))
	s.addContainer(c)
	go c.watchInit(context.WithoutCancel(ctx))
	return &taskapi.CreateTaskResponse{Pid: pid}, nil
}

func (s *Service) newContainer(r *taskapi.CreateTaskRequest, sandboxed *sandbox.Container) *container {
	streams := sandboxed.Stdio()
	streams.Stdin = r.GetStdin()
	streams.Stdout = r.GetStdout()
	streams.Stderr = r.GetStderr()

	exitCtx, cancelExit := context.WithCancel(context.Background()) //nolint:gosec // watchInit calls cancelExit.
	return &container{
		id:         r.GetID(),
		bundle:     r.GetBundle(),
		sandboxed:  sandboxed,
		events:     s.config.Events,
		init:       newProcess("", streams),
		exitCtx:    exitCtx,
		cancelExit: cancelExit,
		execs:      map[string]*process{},
	}
}

func createEvent(r *taskapi.CreateTaskRequest, pid uint32) *eventtypes.TaskCreate {
	return &eventtypes.TaskCreate{
		ContainerID: r.GetID(),
		Bundle:      r.GetBundle(),
		Rootfs:      r.GetRootfs(),
		Pid:         pid,
		IO: &eventtypes.TaskIO{
			Stdin:    r.GetStdin(),
			Stdout:   r.GetStdout(),
			Stderr:   r.GetStderr(),
			Terminal: r.GetTerminal(),
		},
	}
}
