package integration

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
)

// python is where withPython puts Python 3.13, which has the packages in tools/python/requirements.txt.
const python = "/python/bin/python3"

// needPython skips a test unless make tools has made Python 3.13, and returns its directory.
func needPython(t testing.TB) string {
	t.Helper()
	if _, err := os.Stat(toolsDir + "/python/bin/python3"); err != nil {
		t.Skip("Python 3.13 is missing: make bin/tools/python needs Debian or Ubuntu, and says why it fails")
	}
	return must(filepath.EvalSymlinks(toolsDir + "/python"))
}

// withPython mounts Python 3.13, or skips the test. The profile must waive mount.protected.
func withPython(t testing.TB) oci.SpecOpts {
	t.Helper()
	return bind(needPython(t), "/python", "ro")
}
