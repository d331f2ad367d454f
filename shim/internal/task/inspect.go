package task

import (
	"cmp"
	"context"
	"slices"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/typeurl/v2"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
)

// State describes a process. It never waits for the backend.
func (s *Service) State(_ context.Context, r *taskapi.StateRequest) (*taskapi.StateResponse, error) {
	c, p, err := s.findProcess(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	current := p.state()
	// Pausing a container freezes its execs too.
	if current.status == running && c.init.state().status == paused {
		current.status = paused
	}
	return &taskapi.StateResponse{
		ID:         cmp.Or(p.execID, c.id),
		ExecID:     p.execID,
		Bundle:     c.bundle,
		Pid:        current.pid(),
		Status:     current.status,
		Stdin:      p.streams.Stdin,
		Stdout:     p.streams.Stdout,
		Stderr:     p.streams.Stderr,
		Terminal:   p.streams.Terminal,
		ExitStatus: current.exitStatus(),
		ExitedAt:   current.exitedAt(),
	}, nil
}

// Wait returns when a process has stopped.
func (s *Service) Wait(ctx context.Context, r *taskapi.WaitRequest) (*taskapi.WaitResponse, error) {
	_, p, err := s.findProcess(r.GetID(), r.GetExecID())
	if err != nil {
		return nil, err
	}
	if err := p.waitStopped(ctx); err != nil {
		return nil, err
	}
	last := p.state()
	return &taskapi.WaitResponse{ExitStatus: last.exitStatus(), ExitedAt: last.exitedAt()}, nil
}

// Pids lists the host processes that make up a container.
func (s *Service) Pids(ctx context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	c, err := s.findContainer(r.GetID())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, sandbox.CallTimeout)
	defer cancel()
	pids, err := c.sandboxed.Pids(ctx)
	if err != nil {
		return nil, c.sandboxed.ExplainError(ctx, "list the processes of", err)
	}

	processes, err := c.describeRunningExecs()
	if err != nil {
		return nil, err
	}
	isExec := map[uint32]bool{}
	for _, exec := range processes {
		isExec[exec.GetPid()] = true
	}
	for _, pid := range pids {
		if !isExec[toUint32(pid)] {
			processes = append(processes, &tasktypes.ProcessInfo{Pid: toUint32(pid)})
		}
	}

	slices.SortFunc(processes, func(a, b *tasktypes.ProcessInfo) int { return cmp.Compare(a.GetPid(), b.GetPid()) })
	return &taskapi.PidsResponse{Processes: processes}, nil
}

func (c *container) describeRunningExecs() ([]*tasktypes.ProcessInfo, error) {
	var processes []*tasktypes.ProcessInfo
	for _, p := range c.listExecs() {
		current := p.state()
		if current.status != running {
			continue
		}
		details, err := typeurl.MarshalAnyToProto(&runcoptions.ProcessDetails{ExecID: p.execID})
		if err != nil {
			return nil, err
		}
		processes = append(processes, &tasktypes.ProcessInfo{Pid: current.pid(), Info: details})
	}
	return processes, nil
}

// Stats returns a container's resource usage.
func (s *Service) Stats(ctx context.Context, r *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	c, err := s.findContainer(r.GetID())
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, sandbox.CallTimeout)
	defer cancel()

	metrics, err := c.sandboxed.Handle().Stats(ctx)
	if err != nil {
		if c.init.state().status != stopped && !c.sandboxed.HasExited(ctx) {
			return nil, err
		}
		// gVisor and a VM forget a container that has exited, but containerd asks until the task is deleted.
		metrics = emptyMetrics()
	}
	if err := completeMetrics(metrics); err != nil {
		return nil, err
	}
	stats, err := typeurl.MarshalAnyToProto(metrics)
	return &taskapi.StatsResponse{Stats: stats}, err
}
