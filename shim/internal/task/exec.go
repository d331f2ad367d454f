package task

import (
	"context"
	"fmt"
	"maps"
	"slices"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// Exec admits another process to a container. Start runs it.
func (s *Service) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	c, err := s.findContainer(r.GetID())
	if err != nil {
		return nil, err
	}
	if err := c.init.checkAllowed(opExec); err != nil {
		return nil, err
	}
	spec, err := c.sandboxed.ParseExec(ctx, r.GetExecID(), r.GetSpec().GetValue())
	if err != nil {
		return nil, err
	}
	spec.Terminal = r.GetTerminal()

	p := newProcess(r.GetExecID(), c.execStreams(r))
	// The ID is reserved before the verdict is logged. A Start that finds the process waits for this lock.
	p.lock()
	defer p.unlock()
	if err := c.addExec(p); err != nil {
		return nil, err
	}

	p.admitted, err = c.sandboxed.AdmitExec(ctx, p.execID, spec, p.streams)
	if err != nil {
		c.removeExec(p)
		p.setStopped(neverRan())
		return nil, err
	}
	c.events.Publish(topicExecAdded, &eventtypes.TaskExecAdded{ContainerID: c.id, ExecID: p.execID})
	return &emptypb.Empty{}, nil
}

// execStreams returns an exec's stdio. Its pipes have the same owner as init's.
func (c *container) execStreams(r *taskapi.ExecProcessRequest) stdio.Config {
	streams := c.init.streams
	streams.ID = r.GetExecID()
	streams.Stdin = r.GetStdin()
	streams.Stdout = r.GetStdout()
	streams.Stderr = r.GetStderr()
	streams.Terminal = r.GetTerminal()
	return streams
}

func (c *container) addExec(p *process) error {
	c.mu.Lock()
	defer c.mu.Unlock()

	// An exec with the container's own ID is refused too, because clients would take its exit event for init's.
	if c.execs[p.execID] != nil || p.execID == c.id {
		return fmt.Errorf("process %s: %w", p.execID, errdefs.ErrAlreadyExists)
	}
	c.execs[p.execID] = p
	return nil
}

func (c *container) removeExec(p *process) {
	c.mu.Lock()
	defer c.mu.Unlock()

	if c.execs[p.execID] == p {
		delete(c.execs, p.execID)
	}
}

func (c *container) findExec(execID string) (*process, error) {
	c.mu.Lock()
	defer c.mu.Unlock()

	p := c.execs[execID]
	if p == nil {
		return nil, fmt.Errorf("process %s: %w", execID, errdefs.ErrNotFound)
	}
	return p, nil
}

func (c *container) listExecs() []*process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.execs))
}

func (c *container) startExec(ctx context.Context, p *process) error {
	if err := p.lockFor(ctx, opStart); err != nil {
		return err
	}
	defer p.unlock()

	if err := c.launchExec(ctx, p); err != nil {
		c.stopExec(ctx, p, neverRan(), sandbox.ReasonStartFailed)
		return err
	}
	p.setStatus(running)
	c.events.Publish(topicExecStarted, &eventtypes.TaskExecStarted{ContainerID: c.id, ExecID: p.execID, Pid: p.state().pid()})
	go c.watchExec(context.WithoutCancel(ctx), p)
	return nil
}

// launchExec opens an exec's stdio, and has the backend start it. If that succeeds, the exec counts in liveExecs.
func (c *container) launchExec(ctx context.Context, p *process) error {
	// Stdin is opened here and not in Exec, because some clients cannot pass on its EOF until Exec has returned.
	io, err := stdio.Open(ctx, p.admitted.Stdio)
	if err != nil {
		return err
	}
	if err := c.addLiveExec(ctx); err != nil {
		io.Close()
		return err
	}

	handle, err := c.sandboxed.Exec(ctx, p.admitted.Process, io.ProcessEnds())
	if err != nil {
		c.liveExecs.Done()
		io.Close()
		return err
	}
	io.CloseProcessEnds()
	p.attach(handle, io)
	return nil
}

// addLiveExec makes init's exit event wait for one more exec. It fails if the container can run none now.
func (c *container) addLiveExec(ctx context.Context) error {
	if err := c.init.checkAllowed(opExec); err != nil {
		return err
	}
	// This comes first, so that init's exit does not wait for a gateway to start.
	if err := c.sandboxed.PrepareExec(ctx); err != nil {
		return err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.initExited {
		return sandbox.StoppedError(opExec.verb)
	}
	c.liveExecs.Add(1)
	return nil
}

func (c *container) watchExec(ctx context.Context, p *process) {
	defer c.liveExecs.Done()
	exit := p.state().handle.Wait()
	p.state().io.Flush(ctx)

	p.lock()
	defer p.unlock()
	c.stopExec(ctx, p, exit, "")
	c.publishExit(p.execID, p.state())
}

// stopExec logs an exec's exit, and marks it stopped. The caller must hold its transition lock.
func (c *container) stopExec(ctx context.Context, p *process, exit backends.Exit, reason string) {
	c.sandboxed.RecordExecExit(ctx, p.execID, exit, reason)
	p.setStopped(exit)
}
