package invocation_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

func TestTempDirIsInTheDefaultRunDirectory(t *testing.T) {
	socket := "/run/containerd/s/" + strings.Repeat("a", 64)
	want := filepath.Join(backends.DefaultDirs().Run, ".tmp", strings.Repeat("a", 24))
	assert.Equal(t, want, invocation.TempDir(socket))
}
