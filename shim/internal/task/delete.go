package task

import (
	"context"
	"fmt"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// Delete removes a process that has stopped, or that was never started.
func (s *Service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	c, p, err := s.findProcess(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}

	// A clean-up that has begun goes on even if the client gives up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), sandbox.CallTimeout)
	defer cancel()
	if p == c.init {
		err = s.deleteContainer(ctx, c)
	} else {
		err = c.deleteExec(ctx, p)
	}
	if err != nil {
		return nil, err
	}

	last := p.state()
	return &taskapi.DeleteResponse{Pid: last.pid(), ExitStatus: last.exitStatus(), ExitedAt: last.exitedAt()}, nil
}

func (c *container) deleteExec(ctx context.Context, p *process) error {
	if err := p.lockFor(ctx, opDelete); err != nil {
		return err
	}
	defer p.unlock()

	current := p.state()
	if current.status == created {
		c.stopExec(ctx, p, backends.Exit{At: time.Now()}, sandbox.ReasonNeverStarted)
	}
	if current.io != nil {
		current.io.Close()
	}
	c.removeExec(p)
	return nil
}

func (s *Service) deleteContainer(ctx context.Context, c *container) error {
	if err := c.killIfNeverStarted(ctx); err != nil {
		return err
	}
	// The exit needs the transition lock, so this waits without it.
	if err := c.init.waitStopped(ctx); err != nil {
		return fmt.Errorf("container %s did not stop when it was killed: %w", c.id, errdefs.ErrUnavailable)
	}

	if err := c.init.lockFor(ctx, opDelete); err != nil {
		return err
	}
	defer c.init.unlock()
	// Another Delete may have got the lock first, and a new container may have the ID by now.
	if current, _ := s.findContainer(c.id); current != c {
		return fmt.Errorf("container %s: %w", c.id, errdefs.ErrNotFound)
	}

	last := c.init.state()
	last.io.Close()
	for _, p := range c.listExecs() {
		if err := c.deleteExec(ctx, p); err != nil {
			log.G(ctx).WithError(err).Warn("could not delete exec " + p.execID)
		}
	}
	if err := c.sandboxed.Destroy(ctx); err != nil {
		return err
	}

	c.events.Publish(topicDelete, &eventtypes.TaskDelete{
		ContainerID: c.id,
		Pid:         last.pid(),
		ExitStatus:  last.exitStatus(),
		ExitedAt:    last.exitedAt(),
	})
	s.removeContainer(c.id)
	return nil
}

// killIfNeverStarted returns an error if the container is running or paused.
func (c *container) killIfNeverStarted(ctx context.Context) error {
	if err := c.init.lockFor(ctx, opDelete); err != nil {
		return err
	}
	defer c.init.unlock()

	if c.init.state().status == created {
		c.sandboxed.Kill(ctx, sandbox.ReasonNeverStarted)
	}
	return nil
}

// DeleteOrphan implements the shim's delete command, which containerd runs when it has lost a container's shim.
// The response is nil if the shim died before it had chosen a backend.
func DeleteOrphan(ctx context.Context, sandboxes *sandbox.Manager, r *state.Record) (*taskapi.DeleteResponse, error) {
	err := sandboxes.RemoveOrphan(ctx, r)
	if r.Exit == nil {
		return nil, err
	}
	return &taskapi.DeleteResponse{
		Pid:        toUint32(r.Pid),
		ExitStatus: toUint32(r.Exit.Status),
		ExitedAt:   timestamppb.New(r.Exit.At),
	}, err
}
