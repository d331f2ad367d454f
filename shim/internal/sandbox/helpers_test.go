package sandbox_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

const (
	// pod is the ID of the pause container in every test that has one.
	pod = "pod"
	// filtered is a profile's setting that needs a gateway.
	filtered = `network.egress = "public"`
)

var errInjected = errors.New("injected failure")

// fixture calls a Manager as the task service would.
type fixture struct {
	*sandboxtest.Env
	t *testing.T
}

// withManager runs a test in a synctest bubble, where timers take no real time. settings are for the profile.
func withManager(t *testing.T, settings string, test func(t *testing.T, f *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{Env: sandboxtest.New(t, settings), t: t}
		test(t, f)

		// The exits are recorded before the temporary directories are removed.
		f.Backend.KillAll()
		synctest.Wait()
	})
}

// createFrom creates a container, and records its exit when it comes.
func (f *fixture) createFrom(request *taskapi.CreateTaskRequest) *sandbox.Container {
	ctx := context.WithoutCancel(f.t.Context())
	c, err := f.Manager.Admit(ctx, request)
	require.NoError(f.t, err)
	require.NoError(f.t, c.Create(ctx, backends.Stdio{}))

	go func() {
		exit := c.Handle().Wait()
		c.InitExited(ctx)
		c.RecordExit(ctx, exit, false)
	}()
	return c
}

func (f *fixture) create(id string, edits ...func(*specs.Spec)) *sandbox.Container {
	return f.createFrom(f.Request(id, edits...))
}

func (f *fixture) start(c *sandbox.Container) *sandbox.Container {
	require.NoError(f.t, c.CheckCanStart())
	require.NoError(f.t, c.Start(f.t.Context()))
	return c
}

func (f *fixture) run(id string, edits ...func(*specs.Spec)) *sandbox.Container {
	return f.start(f.create(id, edits...))
}

// exit ends a container's init, and returns once that has been recorded.
func (f *fixture) exit(id string) {
	f.Backend.Container(id).Exit(0)
	synctest.Wait()
}

// exitReasons returns the reason in each exit record, by the container's ID.
func (f *fixture) exitReasons() map[string]string {
	synctest.Wait()
	reasons := map[string]string{}
	for _, record := range f.AuditRecords() {
		if record.Event == "exit" {
			reasons[record.ID] = record.Reason
		}
	}
	return reasons
}
