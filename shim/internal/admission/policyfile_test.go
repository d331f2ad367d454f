package admission

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAPolicyThatIsNoOrdinaryFileFailsWithoutBlocking(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, unix.Mkfifo(fifo, 0o600))

	for path, want := range map[string]string{
		fifo:          "version is missing",
		"/dev/zero":   "larger than the limit",
		t.TempDir():   "is a directory",
		"policy.toml": "not an absolute path",
	} {
		_, err := LoadPolicy(path, nil)
		assert.ErrorContains(t, err, want)
	}
}
