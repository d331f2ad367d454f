package external

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// callTimeout bounds the calls that no request of containerd's is waiting on.
	callTimeout = 30 * time.Second
	// eventTimeout is how long an exit by SIGKILL waits to hear of an OOM, and Spent for an answer.
	eventTimeout = time.Second
)

type container struct {
	*process
	inst  backends.Instance
	shim  *shim
	execs atomic.Uint64
	oom   chan struct{}
	// exitTold is closed at the first process's exit event, which follows that of an OOM.
	exitTold chan struct{}
	tellExit sync.Once
	lost     sync.Once

	isolation policy.Isolation
	// cgroup is nil until there is a limit to read back.
	cgroup *cgroup.Group
}

// process is the container's first process if it has no execID.
type process struct {
	of      *container
	execID  string
	pid     int
	streams *streams
	ended   atomic.Bool
}

func (c *container) create(ctx context.Context, stdio backends.Stdio, terminal bool) error {
	request := &taskapi.CreateTaskRequest{ID: c.inst.ID, Bundle: innerBundle(&c.inst), Terminal: terminal}
	var err error
	if c.inst.SystemdCgroup {
		if request.Options, err = typeurl.MarshalAnyToProto(&options.Options{SystemdCgroup: true}); err != nil {
			return err
		}
	}
	s, err := newStreams(request.GetBundle(), stdio, terminal)
	if err != nil {
		return err
	}
	request.Stdin, request.Stdout, request.Stderr = s.stdin, s.stdout, s.stderr
	var created taskapi.CreateTaskResponse
	if err := c.shim.call(ctx, "Create", request, &created); err != nil {
		s.abandon()
		return err
	}
	c.process = &process{of: c, pid: int(created.GetPid()), streams: s}
	return nil
}

func (c *container) Start(ctx context.Context) error {
	_, err := c.start(ctx)
	return err
}

func (p *process) start(ctx context.Context) (pid int, err error) {
	var started taskapi.StartResponse
	err = p.of.shim.call(ctx, "Start", &taskapi.StartRequest{ID: p.of.inst.ID, ExecID: p.execID}, &started)
	p.streams.connected(func() {
		p.later("CloseIO", &taskapi.CloseIORequest{ID: p.of.inst.ID, ExecID: p.execID, Stdin: true})
	})
	return int(started.GetPid()), err
}

// later makes a call whose failure changes nothing.
func (p *process) later(method string, request proto.Message) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	_ = p.of.shim.call(ctx, method, request, nil)
}

// asJSON packs one of the OCI spec's types as containerd does.
func asJSON[T specs.Process | specs.LinuxResources](name string, value *T) (*anypb.Any, error) {
	data, err := json.Marshal(value)
	return &anypb.Any{TypeUrl: "types.containerd.io/opencontainers/runtime-spec/1/" + name, Value: data}, err
}

func (c *container) Exec(ctx context.Context, spec *specs.Process, stdio backends.Stdio) (backends.Process, error) {
	packed, err := asJSON("Process", spec)
	if err != nil {
		return nil, err
	}
	s, err := newStreams(innerBundle(&c.inst), stdio, spec.Terminal)
	if err != nil {
		return nil, err
	}
	p := &process{of: c, execID: fmt.Sprint("exec-", c.execs.Add(1)), streams: s}
	err = c.shim.call(ctx, "Exec", &taskapi.ExecProcessRequest{
		ID: c.inst.ID, ExecID: p.execID, Spec: packed, Terminal: spec.Terminal, Stdin: s.stdin, Stdout: s.stdout, Stderr: s.stderr,
	}, nil)
	if err == nil {
		p.pid, err = p.start(ctx)
	}
	if err != nil {
		s.abandon()
		go p.later("Delete", &taskapi.DeleteRequest{ID: c.inst.ID, ExecID: p.execID}) //nolint:gosec // It outlasts the request.
		return nil, err
	}
	return p, nil
}

func (p *process) Pid() int          { return p.pid }
func (p *process) Console() *os.File { return p.streams.console }

func (p *process) Resize(ctx context.Context, width, height uint16) error {
	return p.of.shim.call(ctx, "ResizePty", &taskapi.ResizePtyRequest{ID: p.of.inst.ID, ExecID: p.execID, Width: uint32(width), Height: uint32(height)}, nil)
}

func (p *process) Signal(ctx context.Context, sig syscall.Signal) error {
	return p.kill(ctx, sig, false)
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	if err := c.kill(ctx, sig, true); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

func (p *process) kill(ctx context.Context, sig syscall.Signal, all bool) error {
	if sig == syscall.SIGKILL && p.execID == "" {
		// A shim that cannot even end a container is of no more use, and Wait goes on from there.
		time.AfterFunc(releaseTimeout, func() {
			if !p.ended.Load() {
				if err := killShim(sandboxDir(&p.of.inst)); err != nil {
					log.G(ctx).WithError(err).Warn("could not kill the other shim")
				}
			}
		})
	}
	err := p.of.shim.call(ctx, "Kill", &taskapi.KillRequest{ID: p.of.inst.ID, ExecID: p.execID, Signal: uint32(sig), All: all}, nil) //nolint:gosec // It came as one.
	if errdefs.IsNotFound(err) || errors.Is(err, ttrpc.ErrClosed) {
		return os.ErrProcessDone
	}
	return err
}

func (p *process) Wait() backends.Exit {
	c := p.of
	var ended taskapi.WaitResponse
	err := c.shim.call(context.Background(), "Wait", &taskapi.WaitRequest{ID: c.inst.ID, ExecID: p.execID}, &ended)
	p.ended.Store(true)
	exit := backends.Exit{Status: int(ended.GetExitStatus()), At: ended.GetExitedAt().AsTime()}
	switch {
	case err != nil:
		// Its processes run on, and must not outlast the report of their end.
		c.lost.Do(func() {
			ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
			defer cancel()
			_ = deleteByProgram(ctx, &c.inst)
		})
		exit = backends.Exit{Status: backends.Killed, At: time.Now(), Reason: "the backend's shim was lost"}
	case p.execID == "" && exit.Status == backends.Killed:
		select {
		case <-c.exitTold:
		case <-time.After(eventTimeout):
		}
	}
	p.streams.drain()
	if p.execID != "" {
		go p.later("Delete", &taskapi.DeleteRequest{ID: c.inst.ID, ExecID: p.execID})
	}
	return exit
}

func (c *container) Pause(ctx context.Context) error {
	return c.shim.call(ctx, "Pause", &taskapi.PauseRequest{ID: c.inst.ID}, nil)
}

func (c *container) Resume(ctx context.Context) error {
	return c.shim.call(ctx, "Resume", &taskapi.ResumeRequest{ID: c.inst.ID}, nil)
}

func (c *container) Update(ctx context.Context, resources *specs.LinuxResources) error {
	packed, err := asJSON("LinuxResources", resources)
	if err != nil {
		return err
	}
	return c.shim.call(ctx, "Update", &taskapi.UpdateTaskRequest{ID: c.inst.ID, Resources: packed}, nil)
}

func (c *container) Pids(ctx context.Context) (pids []int, err error) {
	var listed taskapi.PidsResponse
	err = c.shim.call(ctx, "Pids", &taskapi.PidsRequest{ID: c.inst.ID}, &listed)
	for _, p := range listed.GetProcesses() {
		pids = append(pids, int(p.GetPid()))
	}
	return pids, err
}

func (c *container) Stats(ctx context.Context) (proto.Message, error) {
	var stats taskapi.StatsResponse
	if err := c.shim.call(ctx, "Stats", &taskapi.StatsRequest{ID: c.inst.ID}, &stats); err != nil {
		return nil, err
	}
	return stats.GetStats().UnmarshalNew()
}

func (c *container) Spent() backends.ResourceUsage {
	ctx, cancel := context.WithTimeout(context.Background(), eventTimeout)
	defer cancel()
	var memory, cpu uint64
	stats, _ := c.Stats(ctx)
	switch m := stats.(type) {
	case *v1.Metrics:
		memory, cpu = m.GetMemory().GetUsage().GetMax(), m.GetCPU().GetUsage().GetTotal()
	case *v2.Metrics:
		memory, cpu = m.GetMemory().GetMaxUsage(), m.GetCPU().GetUsageUsec()*uint64(time.Microsecond)
	}
	return backends.ResourceUsage{PeakMemory: memory, CPU: time.Duration(cpu)}
}

func (c *container) OOM() <-chan struct{} { return c.oom }
