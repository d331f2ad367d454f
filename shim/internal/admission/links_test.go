package admission

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// newLinkedKey returns a directory in which conf/key leads to store/v1/key by way of others, and an admitter whose policy
// names it.
func newLinkedKey(t *testing.T) (dir string, admitter *Admitter) {
	dir = tempDir(t)
	for _, name := range []string{"conf", "mid/other", "store/v1", "detour/in", "work"} {
		require.NoError(t, os.MkdirAll(filepath.Join(dir, name), 0o755))
	}
	for link, target := range map[string]string{
		"conf/key": "../mid/current/key", "mid/current": "../detour/in/../../store/v1",
		"conf/same": "key", "conf/out": "../work/key", "conf/round": "../work/back", "work/back": "../conf/key",
	} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	return dir, newTestAdmitter(t, testPolicy+"[profiles.sandboxed]\nnetwork.egress = 'public'\n"+
		"secrets = [{ env = 'KEY', hosts = 'a.test', file = '"+dir+"/conf/key' }]")
}

func TestEachLinkOnTheWayToANamedFileIsProtected(t *testing.T) {
	dir, admitter := newLinkedKey(t)
	for source, isProtected := range map[string]bool{
		"conf": true, "mid": true, "detour": true, "store": true, "mid/other": false, "work": false,
	} {
		result := admitter.Admit(t.Context(), policy.Request{Spec: &specs.Spec{
			Root:    &specs.Root{Path: "rootfs"},
			Linux:   &specs.Linux{},
			Process: &specs.Process{Args: []string{"sh"}, Cwd: "/"},
			Mounts:  []specs.Mount{{Type: "bind", Source: filepath.Join(dir, source), Destination: "/m"}},
		}}, nil)
		result.Close()
		isRefusal := func(v policy.Violation) bool {
			return v.Check == "mount.protected" && strings.Contains(v.Message, "a secret's file")
		}
		assert.Equal(t, isProtected, slices.ContainsFunc(result.Violations, isRefusal), "%s: %v", source, result.Violations)
	}
}

func TestAPlanProtectsAFileOnlyIfNoMountCanReachIt(t *testing.T) {
	dir, _ := newLinkedKey(t)
	plan := &policy.Plan{Protected: []policy.ProtectedPath{{Path: dir + "/conf/key"}}}
	for file, want := range map[string]bool{
		"/etc/bulkhead/secrets/key": true, "/etc/corp/key": true, "/var/run/credentials/key": true,
		dir + "/conf/key": true, dir + "/store/v1/key": true, dir + "/conf/same": true,

		dir + "/work/key": false, dir + "/conf/other": false, dir + "/conf/out": false, dir + "/conf/round": false,
		dir + "/work/.aws/key": false, "/var/lib/docker/volumes/v/_data/key": false, "/dev/shm/a/key": false,
		"/usr/src/app/key": false, "/etc/ssl/certs/key": false,
	} {
		assert.Equal(t, want, Protects(plan, file), file)
	}
}
