package external

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// usageTimeout is how long Spent waits for the external shim to answer.
const usageTimeout = time.Second

// container implements [backends.Container]. The embedded process is its init.
type container struct {
	*process
	inst      backends.Instance
	dir       sandboxDir
	isolation policy.Isolation
	shim      *shim
	// execCount numbers the exec IDs.
	execCount atomic.Uint64
	// cgroup is nil until there is a limit to verify.
	cgroup *cgroup.Group

	oom chan struct{}
	// exitEvent is closed when init's exit event arrives. A shim publishes an OOM event before that.
	exitEvent     chan struct{}
	exitEventOnce sync.Once
	// lostShimOnce guards the clean-up after the external shim has died, which every process's Wait notices.
	lostShimOnce sync.Once
}

// create has the external shim create the task, and sets c.process.
func (c *container) create(ctx context.Context, stdio backends.Stdio, terminal bool) error {
	req := &taskapi.CreateTaskRequest{ID: c.inst.ID, Bundle: innerBundle(&c.inst), Terminal: terminal}
	if c.inst.SystemdCgroup {
		opts, err := typeurl.MarshalAnyToProto(&options.Options{SystemdCgroup: true})
		if err != nil {
			return err
		}
		req.Options = opts
	}

	relay, err := newStdioRelay(req.GetBundle(), stdio, terminal)
	if err != nil {
		return err
	}
	req.Stdin = relay.stdinPath
	req.Stdout = relay.stdoutPath
	req.Stderr = relay.stderrPath

	var resp taskapi.CreateTaskResponse
	if err := c.shim.call(ctx, "Create", req, &resp); err != nil {
		relay.abort()
		return err
	}
	c.process = &process{container: c, pid: int(resp.GetPid()), relay: relay}
	return nil
}

func (c *container) Start(ctx context.Context) error {
	_, err := c.start(ctx)
	return err
}

func (c *container) Exec(ctx context.Context, spec *specs.Process, stdio backends.Stdio) (backends.Process, error) {
	packedSpec, err := marshalSpec("Process", spec)
	if err != nil {
		return nil, err
	}
	relay, err := newStdioRelay(innerBundle(&c.inst), stdio, spec.Terminal)
	if err != nil {
		return nil, err
	}

	p := &process{container: c, execID: fmt.Sprint("exec-", c.execCount.Add(1)), relay: relay}
	req := &taskapi.ExecProcessRequest{
		ID:       c.inst.ID,
		ExecID:   p.execID,
		Spec:     packedSpec,
		Terminal: spec.Terminal,
		Stdin:    relay.stdinPath,
		Stdout:   relay.stdoutPath,
		Stderr:   relay.stderrPath,
	}
	err = c.shim.call(ctx, "Exec", req, nil)
	if err == nil {
		p.pid, err = p.start(ctx)
	}
	if err != nil {
		relay.abort()
		go p.deleteExec()
		return nil, err
	}
	return p, nil
}

// marshalSpec packs one of the runtime spec's types as containerd does: as JSON, under containerd's type URL for name.
func marshalSpec[T specs.Process | specs.LinuxResources](name string, value *T) (*anypb.Any, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return &anypb.Any{TypeUrl: "types.containerd.io/opencontainers/runtime-spec/1/" + name, Value: data}, nil
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	err := c.kill(ctx, sig, true)
	return child.IgnoreDone(err)
}

func (c *container) Pause(ctx context.Context) error {
	return c.shim.call(ctx, "Pause", &taskapi.PauseRequest{ID: c.inst.ID}, nil)
}

func (c *container) Resume(ctx context.Context) error {
	return c.shim.call(ctx, "Resume", &taskapi.ResumeRequest{ID: c.inst.ID}, nil)
}

func (c *container) Update(ctx context.Context, resources *specs.LinuxResources) error {
	packed, err := marshalSpec("LinuxResources", resources)
	if err != nil {
		return err
	}
	return c.shim.call(ctx, "Update", &taskapi.UpdateTaskRequest{ID: c.inst.ID, Resources: packed}, nil)
}

func (c *container) Pids(ctx context.Context) ([]int, error) {
	var resp taskapi.PidsResponse
	if err := c.shim.call(ctx, "Pids", &taskapi.PidsRequest{ID: c.inst.ID}, &resp); err != nil {
		return nil, err
	}

	var pids []int
	for _, info := range resp.GetProcesses() {
		pids = append(pids, int(info.GetPid()))
	}
	return pids, nil
}

func (c *container) Stats(ctx context.Context) (proto.Message, error) {
	var resp taskapi.StatsResponse
	if err := c.shim.call(ctx, "Stats", &taskapi.StatsRequest{ID: c.inst.ID}, &resp); err != nil {
		return nil, err
	}
	return resp.GetStats().UnmarshalNew()
}

// Spent returns zero if the external shim gives no metrics in time.
func (c *container) Spent() backends.ResourceUsage {
	ctx, cancel := context.WithTimeout(context.Background(), usageTimeout)
	defer cancel()
	stats, _ := c.Stats(ctx)

	var peakMemory, cpuNanos uint64
	switch metrics := stats.(type) {
	case *v1.Metrics:
		peakMemory = metrics.GetMemory().GetUsage().GetMax()
		cpuNanos = metrics.GetCPU().GetUsage().GetTotal()
	case *v2.Metrics:
		peakMemory = metrics.GetMemory().GetMaxUsage()
		cpuNanos = metrics.GetCPU().GetUsageUsec() * uint64(time.Microsecond)
	}
	return backends.ResourceUsage{PeakMemory: peakMemory, CPU: time.Duration(cpuNanos)}
}

func (c *container) OOM() <-chan struct{} { return c.oom }
