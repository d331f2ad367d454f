package task

import (
	"cmp"
	"context"
	"slices"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/typeurl/v2"
)

// State describes a process. It never waits for the backend.
func (s *Service) State(_ context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	c, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	now := p.snapshot()
	if now.status == running && c.init.snapshot().status == paused {
		now.status = paused
	}
	return &taskapi.StateResponse{
		ID: cmp.Or(p.execID, c.id), ExecID: p.execID, Bundle: c.bundle, Pid: now.pid, Status: now.status,
		Stdin: p.paths.Stdin, Stdout: p.paths.Stdout, Stderr: p.paths.Stderr, Terminal: p.paths.Terminal,
		ExitStatus: now.exitStatus, ExitedAt: now.exitedAt,
	}, nil
}

// Wait returns when a process has stopped.
func (s *Service) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	_, p, err := s.process(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	select {
	case <-p.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	last := p.snapshot()
	return &taskapi.WaitResponse{ExitStatus: last.exitStatus, ExitedAt: last.exitedAt}, nil
}

// Pids lists the processes of the node that make up a container.
func (s *Service) Pids(ctx context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	c, err := s.container(r.GetID())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pids, err := c.running.Pids(ctx)
	if err != nil {
		return nil, c.stoppedOr(ctx, "list the processes of", err)
	}
	var response taskapi.PidsResponse
	for _, p := range c.allExecs() {
		if now := p.snapshot(); now.status == running {
			details, err := typeurl.MarshalAnyToProto(&runcoptions.ProcessDetails{ExecID: p.execID})
			if err != nil {
				return nil, err
			}
			response.Processes = append(response.Processes, &tasktypes.ProcessInfo{Pid: now.pid, Info: details})
			pids = slices.DeleteFunc(pids, func(pid int) bool { return wire(pid) == now.pid })
		}
	}
	for _, pid := range pids {
		response.Processes = append(response.Processes, &tasktypes.ProcessInfo{Pid: wire(pid)})
	}
	slices.SortFunc(response.Processes, func(a, b *tasktypes.ProcessInfo) int { return cmp.Compare(a.GetPid(), b.GetPid()) })
	return &response, nil
}

// Stats returns a container's use of resources.
func (s *Service) Stats(ctx context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	c, err := s.container(r.GetID())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	metrics, err := c.running.Stats(ctx)
	if err != nil {
		if c.init.snapshot().status != stopped && !c.hasExited(ctx) {
			return nil, err
		}
		// A sandbox forgets a container that has exited, but containerd asks until the task is deleted.
		metrics = emptyMetrics()
	}
	if err := completeMetrics(metrics); err != nil {
		return nil, err
	}
	stats, err := typeurl.MarshalAnyToProto(metrics)
	return &taskapi.StatsResponse{Stats: stats}, err
}
