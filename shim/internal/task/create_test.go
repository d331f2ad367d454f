package task

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

// createAttempt is a Create that a test is about to make.
type createAttempt struct {
	*fixture
	request *taskapi.CreateTaskRequest
	cancel  context.CancelFunc
}

func TestAFailureAtEachStepOfCreateLeavesNothing(t *testing.T) {
	refused := []string{"refuse app"}
	abandoned := []string{"admit app", "exit app: create failed"}

	for _, c := range []struct {
		step      string
		sabotage  func(a *createAttempt)
		wantError string
		wantAudit []string
	}{
		{
			step:      "validate the ID",
			sabotage:  func(a *createAttempt) { a.request.ID = "../app" },
			wantError: "invalid argument",
		},
		{
			step:      "find the bundle",
			sabotage:  func(a *createAttempt) { a.request.Bundle += "-missing" },
			wantError: "no such file",
		},
		{
			step:      "read the spec",
			sabotage:  func(a *createAttempt) { a.writeFile(filepath.Join(a.request.GetBundle(), "config.json"), "{") },
			wantError: "[spec.invalid]",
			wantAudit: refused,
		},
		{
			step:      "read the policy",
			sabotage:  func(a *createAttempt) { a.writeFile(a.PolicyPath, "version = 0") },
			wantError: "[policy.invalid]",
			wantAudit: refused,
		},
		{
			step:      "find the pod",
			sabotage:  func(a *createAttempt) { a.request = a.Request(app, sandboxtest.MemberOf("gone")) },
			wantError: "[pod.missing]",
			wantAudit: refused,
		},
		{
			step:      "mount the root",
			sabotage:  func(a *createAttempt) { a.Host.Fail("MountRootfs", errInjected) },
			wantError: "mount the root: injected failure",
		},
		{
			step:      "check the options",
			sabotage:  func(a *createAttempt) { a.request.Checkpoint = "/checkpoint" },
			wantError: "[checkpoint]",
			wantAudit: refused,
		},
		{
			step:      "check the spec",
			sabotage:  func(a *createAttempt) { a.request = a.Request(app, sandboxtest.WithSysAdmin) },
			wantError: "CAP_SYS_ADMIN",
			wantAudit: refused,
		},
		{
			step:      "write the verdict",
			sabotage:  func(a *createAttempt) { a.BreakAuditLog() },
			wantError: "[audit.unwritable]",
		},
		{
			step: "join the shim's cgroup",
			sabotage: func(a *createAttempt) {
				a.SetOptions(a.request, &runcoptions.Options{ShimCgroup: "/shims"})
				a.Host.Fail("JoinCgroup", errInjected)
			},
			wantError: "injected failure",
			wantAudit: abandoned,
		},
		{
			step: "claim the name",
			sabotage: func(a *createAttempt) {
				record := a.Store.New(backends.Instance{Namespace: sandboxtest.Namespace, ID: app})
				a.writeFile(filepath.Dir(record.Dir()), "a file in place of the namespace's directory")
			},
			wantError: "not a directory",
			wantAudit: abandoned,
		},
		{
			step:      "open the stdio",
			sabotage:  func(a *createAttempt) { a.request.Stdin = filepath.Join(a.t.TempDir(), "missing") },
			wantError: "no such file",
			wantAudit: abandoned,
		},
		{
			step:      "call the backend",
			sabotage:  func(a *createAttempt) { a.Backend.Fail("Create", errInjected) },
			wantError: "injected failure",
			wantAudit: abandoned,
		},
		{
			step:      "read the limits back",
			sabotage:  func(a *createAttempt) { a.Backend.Fail("EnforceLimits", errInjected) },
			wantError: "injected failure",
			wantAudit: abandoned,
		},
		{
			step: "answer containerd",
			sabotage: func(a *createAttempt) {
				a.Backend.Intercept("Create", func(context.Context) error {
					a.cancel()
					return nil
				})
			},
			wantError: "context canceled",
			wantAudit: abandoned,
		},
	} {
		t.Run(c.step, func(t *testing.T) {
			withService(t, func(t *testing.T, f *fixture) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				attempt := &createAttempt{fixture: f, request: f.Request(app), cancel: cancel}
				c.sabotage(attempt)

				_, err := f.service.Create(ctx, attempt.request)

				require.ErrorContains(t, err, c.wantError)
				assert.Equal(t, c.wantAudit, f.Audit())
				assert.Empty(t, f.events())
				assert.False(t, f.busy.Load())
				f.AssertNothingLeft(attempt.request)
			})
		})
	}
}

func (a *createAttempt) writeFile(path, text string) {
	require.NoError(a.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(a.t, os.WriteFile(path, []byte(text), 0o600))
}

func TestAnIDIsFreeAgainAfterAFailedCreate(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.Backend.FailOnce("Create", errInjected)
		_, err := f.service.Create(t.Context(), f.Request(app))
		require.ErrorIs(t, err, errInjected)

		f.mustRun()
		assert.Equal(t, running, f.status(""))
	})
}

func TestAContainerThatIsBeingCreatedHoldsItsIDAndTheShim(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		request := f.Request(app)
		release := f.Backend.Block("Create")
		first := inBackground(func() error {
			_, err := f.service.Create(t.Context(), request)
			return err
		})

		_, err := f.service.Create(t.Context(), f.Request(app))
		require.ErrorIs(t, err, errdefs.ErrAlreadyExists)
		require.ErrorIs(t, f.start(""), errdefs.ErrNotFound)
		f.service.StopIfIdle(t.Context())
		assert.Zero(t, f.stops.Load())

		release()
		require.NoError(t, <-first)
	})
}
