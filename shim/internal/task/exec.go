package task

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

// Exec admits a further process. Start runs it.
func (s *Service) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	c, err := s.container(r.GetID())
	if err != nil {
		return nil, err
	}
	if err := c.init.allows("exec in"); err != nil {
		return nil, err
	}
	if err := c.checkSize(ctx, audit.Record{Request: "exec", ExecID: r.GetExecID()}, r.GetSpec().GetValue()); err != nil {
		return nil, err
	}
	var asked specs.Process
	if err := json.Unmarshal(r.GetSpec().GetValue(), &asked); err != nil || r.GetExecID() == "" {
		return nil, fmt.Errorf("an exec needs an ID and an OCI process: %w", errdefs.ErrInvalidArgument)
	}
	asked.Terminal = r.GetTerminal()
	paths := c.init.paths
	paths.Stdin, paths.Stdout, paths.Stderr, paths.Terminal, paths.ID = r.GetStdin(), r.GetStdout(), r.GetStderr(), r.GetTerminal(), r.GetExecID()
	p := newProcess(paths)
	p.execID = r.GetExecID()

	p.turn <- struct{}{} // Start must wait for the verdict
	defer p.end()
	if err := c.addExec(p); err != nil {
		return nil, err
	}
	if err := c.admitExec(ctx, p, &asked); err != nil {
		c.removeExec(p)
		p.stop(backends.Exit{Status: failedToRun, At: time.Now()})
		return nil, err
	}
	c.events.Publish(topicExecAdded, &eventtypes.TaskExecAdded{ContainerID: c.id, ExecID: p.execID})
	return &emptypb.Empty{}, nil
}

func (c *container) admitExec(ctx context.Context, p *process, asked *specs.Process) error {
	running := admission.Running{Decision: c.decision, Bundle: c.currentRecord().Bundle, Root: c.root, Pid: c.running.Pid()}
	admitted, verdict, ticket := c.gate.AdmitExec(running, asked, p.paths.Logs())
	defer ticket.Close()
	if !verdict.Admitted() && c.rootIsGone() {
		return errStopped("exec in")
	}
	entry := audit.Record{Request: "exec", ExecID: p.execID}
	if len(asked.Args) > 0 {
		entry.Program = asked.Args[0]
	}
	p.spec, p.checked = admitted, p.paths.ResolveFiles(ticket.Locate)
	return c.judge(ctx, entry, verdict)
}

func (c *container) addExec(p *process) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.execs[p.execID] != nil || p.execID == c.id {
		// An exit event with the container's ID would be taken for the container's.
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

func (c *container) allExecs() []*process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.execs))
}

func (c *container) startExec(ctx context.Context, p *process) error {
	if err := p.begin(ctx, "start"); err != nil {
		return err
	}
	defer p.end()
	handle, err := c.launch(ctx, p)
	if err != nil {
		c.stopExec(ctx, p, backends.Exit{Status: failedToRun, At: time.Now()}, "start failed")
		return err
	}
	p.set(running)
	c.watchRunning(ctx)
	c.events.Publish(topicExecStarted, &eventtypes.TaskExecStarted{ContainerID: c.id, ExecID: p.execID, Pid: wire(handle.Pid())})
	go func() {
		defer c.liveExecs.Done()
		exit := handle.Wait()
		p.turn <- struct{}{}
		defer p.end()
		c.stopExec(context.WithoutCancel(ctx), p, exit, "")
		c.publishExit(p.execID, handle.Pid(), exit)
	}()
	return nil
}

// launch starts the exec, and counts it among the live ones if that works.
func (c *container) launch(ctx context.Context, p *process) (_ backends.Process, err error) {
	// stdin is opened only now: some clients cannot yet pass on its end when Exec returns.
	io, err := stdio.Open(ctx, p.checked)
	if err != nil {
		return nil, err
	}
	defer func() {
		if io.Release(); err != nil {
			io.Close()
		}
	}()
	if err := c.init.allows("exec in"); err != nil {
		return nil, err
	}
	if err := c.checkOrder(p); err != nil {
		return nil, err
	}
	if err := c.limitNetwork(ctx); err != nil {
		return nil, c.stoppedOr(ctx, "exec in", err)
	}
	c.mu.Lock()
	ending := c.ending
	if !ending {
		c.liveExecs.Add(1)
	}
	c.mu.Unlock()
	if ending {
		return nil, errStopped("exec in")
	}
	c.monitor.RedactEnv(p.spec.Env)
	handle, err := c.running.Exec(ctx, p.spec, io.Process())
	if err != nil {
		c.liveExecs.Done()
		return nil, c.stoppedOr(ctx, "exec in", err)
	}
	p.attach(handle, io)
	return handle, nil
}

func (c *container) stopExec(ctx context.Context, p *process, exit backends.Exit, reason string) {
	_ = appendAudit(ctx, new(c.currentRecord()), audit.Record{Event: audit.ExecExit, ExecID: p.execID, ExitCode: &exit.Status, Reason: reason})
	p.stop(exit)
}
