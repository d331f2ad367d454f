package syscallarg

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestResolveProcLinks(t *testing.T) {
	for file, want := range map[string]string{
		"/proc/self/root/etc/passwd":             "/etc/passwd",
		"/proc/1/task/7/root/proc/self/cwd/file": "/work/file",
		"/proc/thread-self/root":                 "/",
		"/proc/7/cwd/file":                       "/proc/7/cwd/file",
		"/proc/self/rooted":                      "/proc/self/rooted",
		"/srv/proc/self/root/file":               "/srv/proc/self/root/file",
	} {
		assert.Equal(t, want, ResolveProcLinks(file, "/work"), file)
	}
}
