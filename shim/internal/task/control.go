package task

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"syscall"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// Start runs a container's first process, or an exec.
func (s *Service) Start(ctx context.Context, r *taskapi.StartRequest) (*taskapi.StartResponse, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	// A start that was cut short could leave a process that nobody knows of.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), setUpTimeout)
	defer cancel()
	// But a runtime that hangs must not keep a killed container from being deleted.
	defer context.AfterFunc(c.over, cancel)()
	if p == c.init {
		err = c.start(ctx)
	} else {
		err = c.startExec(ctx, p)
	}
	return &taskapi.StartResponse{Pid: p.snapshot().pid}, err
}

// Kill signals a process, or all of a container's.
func (s *Service) Kill(ctx context.Context, r *taskapi.KillRequest) (*emptypb.Empty, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	switch now, sig := p.snapshot(), syscall.Signal(r.GetSignal()); {
	case now.status == stopped:
		err = errFinished
	case now.handle == nil:
		err = fmt.Errorf("process %s has not started: %w", p.execID, errdefs.ErrFailedPrecondition)
	case r.GetAll() && p == c.init:
		err = c.running.SignalAll(ctx, sig)
	default:
		err = now.handle.Signal(ctx, sig)
	}
	return &emptypb.Empty{}, finishedIfDone(err)
}

// change runs a request that alters a container, in its first process's turn.
func (s *Service) change(ctx context.Context, id, request string, do func(context.Context, *container) error) (*emptypb.Empty, error) {
	c, err := s.container(id)
	if err != nil {
		return nil, err
	}
	if err := c.init.begin(ctx, request); err != nil {
		return nil, err
	}
	defer c.init.end()
	// Cut short, it would leave the backend in a state that the shim does not know.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	return &emptypb.Empty{}, c.stoppedOr(ctx, request, do(ctx, c))
}

// Pause freezes a container.
func (s *Service) Pause(ctx context.Context, r *taskapi.PauseRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), "pause", func(ctx context.Context, c *container) error {
		if err := c.running.Pause(ctx); err != nil {
			return err
		}
		c.setStatus(ctx, paused)
		s.Events.Publish(topicPaused, &eventtypes.TaskPaused{ContainerID: c.id})
		return nil
	})
}

// Resume thaws a container.
func (s *Service) Resume(ctx context.Context, r *taskapi.ResumeRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), "resume", func(ctx context.Context, c *container) error {
		if err := c.running.Resume(ctx); err != nil {
			return err
		}
		c.setStatus(ctx, running)
		s.Events.Publish(topicResumed, &eventtypes.TaskResumed{ContainerID: c.id})
		return nil
	})
}

// Update admits new resources for a container, and applies them.
func (s *Service) Update(ctx context.Context, r *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	return s.change(ctx, r.GetID(), "update", func(ctx context.Context, c *container) error {
		if err := c.checkSize(ctx, audit.Record{Request: "update"}, r.GetResources().GetValue()); err != nil {
			return err
		}
		var asked specs.LinuxResources
		if err := json.Unmarshal(r.GetResources().GetValue(), &asked); err != nil {
			return fmt.Errorf("an update needs OCI resources for Linux: %w", errdefs.ErrInvalidArgument)
		}
		admitted, verdict := c.decision.AdmitUpdate(&asked)
		if err := c.judge(ctx, audit.Record{Request: "update"}, verdict); err != nil {
			return err
		}
		return c.update(ctx, admitted)
	})
}

// Checkpoint is always refused.
func (s *Service) Checkpoint(ctx context.Context, r *taskapi.CheckpointTaskRequest) (*emptypb.Empty, error) {
	c, err := s.container(r.GetID())
	if err != nil {
		return nil, err
	}
	return nil, c.judge(ctx, audit.Record{Request: "checkpoint"}, policy.Verdict{Violations: []policy.Violation{policy.Violationf("checkpoint",
		"bulkhead takes no checkpoint of %s, since a restore could not be checked; commit its files to an image instead", c.id)}})
}

// ResizePty sets the size of a process's terminal. Without one it does nothing.
func (s *Service) ResizePty(ctx context.Context, r *taskapi.ResizePtyRequest) (*emptypb.Empty, error) {
	_, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if now := p.snapshot(); now.handle != nil && now.status != stopped {
		err = now.handle.Resize(ctx, uint16(min(r.GetWidth(), math.MaxUint16)), uint16(min(r.GetHeight(), math.MaxUint16)))
	}
	return &emptypb.Empty{}, err
}

// CloseIO says that a process's input is complete.
func (s *Service) CloseIO(_ context.Context, r *taskapi.CloseIORequest) (*emptypb.Empty, error) {
	_, p, err := s.process(r.GetID(), r.GetExecID())
	if err == nil && r.GetStdin() {
		p.closeStdin()
	}
	return &emptypb.Empty{}, err
}
