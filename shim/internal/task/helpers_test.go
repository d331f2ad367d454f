package task

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	eventtypes "github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/fakebackend"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

// app is the ID of the container in every test.
const app = "app"

var errInjected = errors.New("injected failure")

// fixture is a Service on a fake backend. It is also the Service's Publisher.
type fixture struct {
	*sandboxtest.Env
	t       *testing.T
	service *Service
	busy    atomic.Bool
	stops   atomic.Int32

	mu        sync.Mutex
	published []string
}

// withService runs a test in a synctest bubble. There, synctest.Wait returns once every goroutine is blocked, which
// lets a test force an ordering, and timeouts take no real time.
func withService(t *testing.T, test func(t *testing.T, f *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{Env: sandboxtest.New(t), t: t}
		f.service = New(Config{
			Sandboxes: f.Manager,
			Events:    f,
			SetBusy:   f.busy.Store,
			Stop:      func() { f.stops.Add(1) },
		})
		test(t, f)

		// The exits are recorded before the temporary directories are removed.
		f.Backend.KillAll()
		synctest.Wait()
	})
}

func (f *fixture) Publish(topic string, event proto.Message) {
	summary := strings.TrimPrefix(topic, "/tasks/")
	if exit, ok := event.(*eventtypes.TaskExit); ok {
		summary += " " + exit.GetID()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.published = append(f.published, summary)
}

func (f *fixture) Flush(context.Context) {}

// events lets the Service do all that it can, and then returns its events, such as "start" or "exit app".
func (f *fixture) events() []string {
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.published)
}

// inBackground makes a request, and returns once it has either finished or blocked.
func inBackground(request func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- request() }()
	synctest.Wait()
	return result
}

func (f *fixture) mustCreate(edits ...func(*specs.Spec)) *fakebackend.Container {
	_, err := f.service.Create(f.t.Context(), f.Request(app, edits...))
	require.NoError(f.t, err)
	return f.Backend.Container(app)
}

func (f *fixture) mustRun(edits ...func(*specs.Spec)) *fakebackend.Container {
	c := f.mustCreate(edits...)
	require.NoError(f.t, f.start(""))
	return c
}

func (f *fixture) mustRunExec(execID string) *fakebackend.Process {
	require.NoError(f.t, f.exec(execID, sandboxtest.Process()))
	require.NoError(f.t, f.start(execID))
	execs := f.Backend.Container(app).Execs()
	return execs[len(execs)-1]
}

func (f *fixture) start(execID string) error {
	_, err := f.service.Start(f.t.Context(), &taskapi.StartRequest{ID: app, ExecID: execID})
	return err
}

func (f *fixture) exec(execID string, process *specs.Process) error {
	spec, err := json.Marshal(process)
	require.NoError(f.t, err)
	_, err = f.service.Exec(f.t.Context(), &taskapi.ExecProcessRequest{ID: app, ExecID: execID, Spec: &anypb.Any{Value: spec}})
	return err
}

func (f *fixture) kill(execID string) error {
	_, err := f.service.Kill(f.t.Context(), &taskapi.KillRequest{ID: app, ExecID: execID, Signal: uint32(syscall.SIGKILL)})
	return err
}

func (f *fixture) delete(execID string) error {
	_, err := f.service.Delete(f.t.Context(), &taskapi.DeleteRequest{ID: app, ExecID: execID})
	return err
}

func (f *fixture) pause() error {
	_, err := f.service.Pause(f.t.Context(), &taskapi.PauseRequest{ID: app})
	return err
}

func (f *fixture) resume() error {
	_, err := f.service.Resume(f.t.Context(), &taskapi.ResumeRequest{ID: app})
	return err
}

func (f *fixture) state(execID string) *taskapi.StateResponse {
	synctest.Wait()
	state, err := f.service.State(f.t.Context(), &taskapi.StateRequest{ID: app, ExecID: execID})
	require.NoError(f.t, err)
	return state
}

func (f *fixture) status(execID string) tasktypes.Status {
	return f.state(execID).GetStatus()
}
