package task

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// Delete removes a process that has stopped or never started.
func (s *Service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	// A clean-up that has begun goes on even if its caller gives up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	if p == c.init {
		err = s.deleteContainer(ctx, c)
	} else {
		err = c.deleteExec(ctx, p)
	}
	if err != nil {
		return nil, err
	}
	last := p.snapshot()
	return &taskapi.DeleteResponse{Pid: last.pid, ExitStatus: last.exitStatus, ExitedAt: last.exitedAt}, nil
}

func (c *container) deleteExec(ctx context.Context, p *process) error {
	if err := p.begin(ctx, "delete"); err != nil {
		return err
	}
	defer p.end()
	if last := p.snapshot(); last.status == created {
		c.stopExec(ctx, p, backends.Exit{At: time.Now()}, "never started")
	} else if last.io != nil {
		last.io.Close()
	}
	c.removeExec(p)
	return nil
}

func (s *Service) deleteContainer(ctx context.Context, c *container) error {
	if err := c.init.begin(ctx, "delete"); err != nil {
		return err
	}
	if c.init.snapshot().status == created {
		c.kill(ctx, "never started")
	}
	c.init.end()
	if !c.init.awaitStop(ctx, callTimeout) {
		return fmt.Errorf("container %s did not stop when it was killed: %w", c.id, errdefs.ErrUnavailable)
	}

	if err := c.init.begin(ctx, "delete"); err != nil {
		return err
	}
	defer c.init.end()
	// Another Delete may have had the turn, and the ID may be in use again.
	if current, _ := s.container(c.id); current != c {
		return fmt.Errorf("container %s: %w", c.id, errdefs.ErrNotFound)
	}
	last := c.init.snapshot()
	last.io.Close()
	for _, p := range c.allExecs() {
		warn(ctx, "delete exec "+p.execID, c.deleteExec(ctx, p))
	}
	c.vacateNetwork(ctx)
	if err := destroy(ctx, c.backend, new(c.currentRecord())); err != nil {
		return err
	}
	c.closeNetwork()
	c.leaveSandbox()
	s.Events.Publish(topicDelete, &eventtypes.TaskDelete{ContainerID: c.id, Pid: last.pid, ExitStatus: last.exitStatus, ExitedAt: last.exitedAt})
	s.remove(c.id)
	return nil
}

// destroy removes all that r's container has on the node. The record goes
// last, and stays if anything else does, so that destroy can be tried again.
func destroy(ctx context.Context, backend backends.Backend, r *state.Record) error {
	var errs []error
	if r.Claimed() {
		inst := r.Instance
		if _, err := os.Stat(inst.Bundle); errors.Is(err, fs.ErrNotExist) {
			// A runtime needs somewhere to log to.
			if inst.Bundle, err = os.MkdirTemp("", "bulkhead-"); err != nil {
				return err
			}
			defer os.RemoveAll(inst.Bundle)
		}
		errs = append(errs, backend.Destroy(ctx, &inst), mounts.Unpin(r.Dir()))
	}
	if r.Gateway.Pid != 0 {
		network.Stop(r.Gateway)
	}
	if err := errors.Join(append(errs, mounts.Detach(rootfsDir(r.Bundle)))...); err != nil {
		return err
	}
	return r.Remove()
}

// CleanUp removes a container whose shim containerd has lost, going by its
// bundle alone: the policy may have changed, or be broken.
func CleanUp(ctx context.Context, bundle string, all []backends.Backend) (*taskapi.DeleteResponse, error) {
	r, err := state.NewStore(backends.DefaultDirs()).Load(bundle)
	if err != nil {
		return nil, err
	}
	err = Remove(ctx, r, all)
	if r.Exit == nil {
		return nil, err
	}
	return &taskapi.DeleteResponse{Pid: wire(r.Pid), ExitStatus: wire(r.Exit.Status), ExitedAt: timestamppb.New(r.Exit.At)}, err
}

// Remove removes a container without its shim's help, and records its exit if the shim did not.
func Remove(ctx context.Context, r *state.Record, all []backends.Backend) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if r.Backend == "" {
		return errors.Join(mounts.Unpin(r.Dir()), r.Remove())
	}
	if r.ID == r.SandboxID {
		// A shim that is still there would race with this, as would a runtime that it had called.
		r.Shim.Kill()
		if last, err := state.NewStore(backends.DefaultDirs()).Load(r.Bundle); err == nil && last.Shim == r.Shim {
			*r = *last
		}
		r.Shim.KillGroup(r.Session, r.Gateway)
	}
	backend := admission.Backend(all, r.Backend, r.External)
	if backend == nil {
		return fmt.Errorf("this release of bulkhead has no backend %s to remove %s with", r.Backend, r.ID)
	}
	if r.Exit == nil {
		recordExit(ctx, r, backends.Exit{Status: backends.Killed, At: time.Now()}, "shim lost", backends.ResourceUsage{})
		warn(ctx, "save the container's record", r.Save())
	}
	return destroy(ctx, backend, r)
}
