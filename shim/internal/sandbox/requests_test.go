package sandbox_test

import (
	"strings"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/stdio"
)

const limited = `limits = { memory = "1GiB", pids = 100 }`

func TestAnUpdateStaysWithinTheProfilesLimits(t *testing.T) {
	withManager(t, limited, func(t *testing.T, f *fixture) {
		c := f.run("app")
		assert.EqualValues(t, 100, f.Backend.Container("app").Limits().Pids)

		require.ErrorIs(t, c.Update(t.Context(), []byte(`{"pids":{"limit":101}}`)), errdefs.ErrPermissionDenied)
		require.ErrorIs(t, c.Update(t.Context(), []byte(`[]`)), errdefs.ErrInvalidArgument)
		assert.NotContains(t, f.Backend.Calls(), "Update app")

		require.NoError(t, c.Update(t.Context(), []byte(`{"pids":{"limit":50}}`)))
		assert.EqualValues(t, 50, f.Backend.Container("app").Limits().Pids)
	})
}

func TestAnUpdateThatDoesNotHoldIsUndone(t *testing.T) {
	withManager(t, limited, func(t *testing.T, f *fixture) {
		c := f.run("app")
		f.Backend.FailOnce("EnforceLimits", errInjected)

		require.ErrorIs(t, c.Update(t.Context(), []byte(`{"pids":{"limit":50}}`)), errInjected)
		assert.EqualValues(t, 100, f.Backend.Container("app").Limits().Pids)
		assert.Empty(t, f.exitReasons())
	})
}

func TestASandboxIsKilledIfItsLimitsCannotBeRestored(t *testing.T) {
	withManager(t, limited, func(t *testing.T, f *fixture) {
		c := f.run("app")
		f.Backend.Fail("EnforceLimits", errInjected)

		err := c.Update(t.Context(), []byte(`{"pids":{"limit":50}}`))
		require.ErrorContains(t, err, "the container was killed")
		assert.Equal(t, map[string]string{"app": "its limits no longer hold"}, f.exitReasons())
		assert.Equal(t, err, c.ExplainError(t.Context(), "update", err), "the exit must not hide its own cause")
	})
}

func TestAnExecIsJudgedByThePlanAndNotByTheBackendsCopy(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		c := f.run("app")
		sandboxtest.WithSysAdmin(f.Backend.Container("app").Request.Decision.Spec)
		privileged := sandboxtest.Process()
		privileged.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"}

		_, err := c.AdmitExec(t.Context(), "privileged", privileged, stdio.Config{})
		require.ErrorIs(t, err, errdefs.ErrPermissionDenied)

		admitted, err := c.AdmitExec(t.Context(), "plain", sandboxtest.Process(), stdio.Config{})
		require.NoError(t, err)
		assert.Equal(t, []string{"/bin/app"}, admitted.Process.Args)
	})
}

func TestAnExecThatCannotBeLoggedIsRefused(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		c := f.run("app")
		f.BreakAuditLog()

		_, err := c.AdmitExec(t.Context(), "job", sandboxtest.Process(), stdio.Config{})
		require.ErrorContains(t, err, "[audit.unwritable]")
	})
}

func TestARequestWithTooManyValuesIsNotDecoded(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		c := f.run("app")
		huge := []byte(`{"rlimits":[` + strings.Repeat("{},", 1<<20) + `{}]}`)

		_, err := c.ParseExec(t.Context(), "job", huge)
		require.ErrorContains(t, err, "[spec.limit]")

		process, err := c.ParseExec(t.Context(), "job", []byte(`{"args":["ls"]}`))
		require.NoError(t, err)
		assert.Equal(t, []string{"ls"}, process.Args)
	})
}

func TestAnErrorIsBlamedOnAnExitOnlyAfterOne(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		c := f.run("app")
		require.ErrorIs(t, c.ExplainError(t.Context(), "pause", errInjected), errInjected)

		f.exit("app")
		require.ErrorIs(t, c.ExplainError(t.Context(), "pause", errInjected), errdefs.ErrFailedPrecondition)

		refusal := c.Checkpoint(t.Context(), nil)
		require.ErrorIs(t, c.ExplainError(t.Context(), "checkpoint", refusal), errdefs.ErrPermissionDenied)
	})
}
