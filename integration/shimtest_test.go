package integration

import (
	"flag"
	"path/filepath"
	"testing"

	"github.com/containerd/shimtest"
)

// timedShimtest allows 2 s for 8 MiB of output, which is more than an emulated vsock carries.
const timedShimtest = "ExecOutputDrainAfterExit"

// skipTimedShimtest leaves timedShimtest out under -short. It is a subtest of shimtest's own, so only -skip can do that.
func skipTimedShimtest() error {
	if !testing.Short() || flag.Lookup("test.skip").Value.String() != "" {
		return nil
	}
	return flag.Set("test.skip", "TestShimtest/firecracker/exec/"+timedShimtest)
}

// TestShimtest runs the core suites of containerd's shim conformance tests.
//
// Their leak check looks for the binary that containerd runs, which is the front and has long exited. The host's own
// leak check runs too, and that one sees the resident.
func TestShimtest(t *testing.T) {
	queueFirst(t)
	t.Setenv("SHIMTEST_TESTBIN", filepath.Join(toolsDir, "shimtest-testbin"))
	// The suites' specs share the host's namespaces and have no capabilities block.
	onEachBackend(t, "mode = 'audit'", func(t *testing.T, h *host) {
		if testing.Short() && h.backend != "firecracker" {
			t.Skip("each test takes seconds to build its image under emulation, so make test alone runs them on this backend")
		}
		config := shimtest.Config{
			ShimBinary: filepath.Join(binDir, "containerd-shim-bulkhead-v1"),
			Env:        map[string]string{"BULKHEAD_POLICY": h.policy},
		}
		t.Run("run", shimtest.NewRunSuite(config).Run)
		if testing.Short() {
			t.Run(timedShimtest, func(t *testing.T) {
				t.Skip("it allows 2 s for 8 MiB, which is more than an emulated vsock carries")
			})
		}
		t.Run("exec", shimtest.NewExecSuite(config).Run)
		t.Run("oom", shimtest.NewOOMSuite(config).Run)
	})
}
