package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	scriptImage = "example.test/script:1"
	// scriptPath is where scriptImage has testdata/script.ts.
	scriptPath = "/app/script.ts"
)

var denoPath = filepath.Join(toolsDir, "deno")

// v8Host returns a host whose profile has the v8 backend and the given settings, and the image of testdata/script.ts.
func v8Host(t testing.TB, settings string) *host {
	return newHost(t, sharedDaemon(t), "default").withProfile("v8", settings).withScriptImage(t.TempDir())
}

// withScriptImage gives the host an image that has testdata/script.ts, and the files in the directory root.
func (h *host) withScriptImage(root string) *host {
	require.NoError(h, os.Chmod(root, 0o755))
	writeFile(h, root+scriptPath, readFile("testdata/script.ts"))
	archive := filepath.Join(h.TempDir(), "script.tar")
	got := runCommand(nil, "./mkimage", "-n", scriptImage, "-e", scriptPath, "-r", root, archive)
	require.Zero(h, got.code, got.stderr)
	return h.withImageFrom(archive, scriptImage)
}

// withImageFrom imports an archive, and makes its image the host's.
func (h *host) withImageFrom(archive, name string) *host {
	got := h.ctr(nil, "image", "import", "--local", archive)
	require.Zero(h, got.code, got.stderr)
	h.image = must(h.client.GetImage(h.ctx, name))
	return h
}

func scriptArgs(steps ...string) oci.SpecOpts {
	return oci.WithProcessArgs(append([]string{scriptPath}, steps...)...)
}

// scriptStep is a step of testdata/script.ts, and a pattern for the whole line that it must print.
type scriptStep struct{ step, want string }

// These are patterns for a step that fails, and for one that Deno's permissions stop.
const (
	scriptFails = "failed: .*"
	denoRefuses = "failed: .*Requires .*(access|permissions).*"
)

func stepArgs(steps []scriptStep) (args []string) {
	for _, s := range steps {
		args = append(args, s.step)
	}
	return args
}

// checkScriptSteps compares the output of a script that has run to its end with what its steps want.
func checkScriptSteps(t testing.TB, steps []scriptStep, got result) {
	t.Helper()
	lines := strings.Split(strings.TrimSuffix(got.stdout, "\n"), "\n")
	require.Len(t, lines, len(steps), "exit code %d: %s", got.code, got.stderr)
	for i, s := range steps {
		assert.Regexp(t, "^(?:"+s.want+")$", lines[i], s.step)
	}
	assert.Zero(t, got.code, got.stderr)
}

// runScriptSteps runs the steps in one container, checks their output, and returns the container, which it has removed.
func (h *host) runScriptSteps(steps []scriptStep, opts ...oci.SpecOpts) *container {
	h.Helper()
	c := h.newContainer(newID(), "", scriptArgs(stepArgs(steps)...), oci.Compose(opts...)).start(nil)
	defer c.remove()
	checkScriptSteps(h, steps, c.finish())
	return c
}

// connect gives a container a veth to the fake internet, and its resolver.
func (inet *fakeInternet) connect(t testing.TB) oci.SpecOpts {
	ns, _ := inet.newConnectedNetns(t)
	resolvConf := writeFile(t, t.TempDir()+"/resolv.conf", "nameserver "+resolverAddress+"\n")
	return oci.Compose(ns.spec(), bind(resolvConf, "/etc/resolv.conf", "ro"))
}
