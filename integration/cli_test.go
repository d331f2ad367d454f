package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func bulkhead(args ...string) result { return command(nil, filepath.Join(binDir, "bulkhead"), args...) }

func TestPsAndAuditShowWhatRuns(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		var listed []struct {
			ID, Profile, Backend, Status string
			Pid                          uint32
		}
		require.NoError(t, json.Unmarshal([]byte(bulkhead("ps", "--json").stdout), &listed))
		require.Len(t, listed, 1)
		assert.Equal(t, fmt.Sprint(b.ID(), "test", n.backend, "running", b.Pid()), fmt.Sprint(listed[0].ID, listed[0].Profile, listed[0].Backend, listed[0].Status, listed[0].Pid))
		assert.Contains(t, bulkhead("ps").stdout, n.backend)
		assert.Contains(t, bulkhead("audit", "--policy", n.policy, b.ID()).stdout, "profile test, on "+n.backend)
		b.remove()
		assert.Equal(t, "[]\n", bulkhead("ps", "--json").stdout)
	})
}

func TestCheckLooksAtTheNodeUnlessOffline(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default")
	link := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(n.socket(), link))
	b := n.define(newID(), "true", bind(link, "/data"))
	spec := n.ctr(nil, "container", "info", "--spec", b.container.ID()).stdout

	live := command(strings.NewReader(spec), filepath.Join(binDir, "bulkhead"), "check", "/dev/stdin")
	assert.Equal(t, 1, live.code, live.stderr)
	assert.Contains(t, live.stdout, strings.TrimPrefix(n.requireRefused("mount.protected", b.create(nil)), "failed to create shim task: bulkhead: refused "))
	assert.Zero(t, bulkhead("check", "--offline", write(t, filepath.Join(t.TempDir(), "config.json"), spec)).code)
}

func TestDoctorTriesEachBackend(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		got := bulkhead("doctor", "--policy", n.policy)
		assert.Zero(t, got.code, got.stdout)
		assert.Regexp(t, "ok +backend "+n.backend+": .* ran a container", got.stdout)
		assert.NoFileExists(t, n.auditLog, "a trial is no workload")

		broken := script(t, filepath.Join(t.TempDir(), "broken"), `[ "$1" = --version ] || exit 1; echo runc version 1.5.3`)
		if n.backend == "external" {
			n.withProfile("other", fmt.Sprintf("[backends.other]\nisolation = 'vm'\nshim = %q", broken))
		} else {
			n.withProfile(n.backend, fmt.Sprintf("[backends.%s]\npath = %q", n.backend, broken))
		}
		got = bulkhead("doctor", "--json", "--policy", n.policy)
		assert.Equal(t, 1, got.code)
		assert.Contains(t, got.stdout, `"ok": false`)
		assert.Regexp(t, "could not run a container|did not boot", got.stdout)
	})
}
