package integration

import (
	"path/filepath"
	"testing"

	"github.com/containerd/shimtest"
)

// TestShimtest runs the core suites of containerd's conformance tests.
//
// Their leak check looks for the binary that containerd runs, which here has
// long exited. So the node's own check runs too, and that sees the resident.
func TestShimtest(t *testing.T) {
	t.Setenv("SHIMTEST_TESTBIN", filepath.Join(toolsDir, "shimtest-testbin"))
	// The suites' specs share the node's namespaces and have no capabilities block.
	onEachBackend(t, "mode = 'audit'", func(t *testing.T, n *node) {
		if testing.Short() && n.backend != "firecracker" {
			t.Skip("each test takes seconds to build its image under emulation, so make test alone runs them on this backend")
		}
		config := shimtest.Config{
			ShimBinary: filepath.Join(binDir, "containerd-shim-bulkhead-v1"),
			Env:        map[string]string{"BULKHEAD_POLICY": n.policy},
		}
		t.Run("run", shimtest.NewRunSuite(config).Run)
		if testing.Short() {
			const timed = "ExecOutputDrainAfterExit"
			t.Run(timed, func(t *testing.T) { t.Skip("it allows 2 s for 8 MiB, which is more than an emulated vsock carries") })
		}
		t.Run("exec", shimtest.NewExecSuite(config).Run)
		t.Run("oom", shimtest.NewOOMSuite(config).Run)
	})
}
