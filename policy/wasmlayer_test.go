package policy_test

import (
	"io/fs"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

var (
	moduleLayer    = policy.WasmLayer{Digest: "sha256:1", Header: []byte("\x00asm\x01\x00\x00\x00")}
	componentLayer = policy.WasmLayer{Digest: "sha256:2", Header: []byte("\x00asm\x0d\x00\x01\x00")}
)

// admitWithLayer decides a container that has no files, and reports whether the host was asked for its image's layer.
func admitWithLayer(t *testing.T, settings string, layer policy.WasmLayer, changes ...change) (d *policy.Decision, asked bool) {
	r := request(t, "ctr-plain")
	program("tool.wasm")(r)
	host(r).WasmLayer = func() policy.WasmLayer {
		asked = true
		return layer
	}
	all(changes...)(r)
	d = withProfile(t, settings).Admit(r)
	return d, asked
}

func TestAWasmLayerGoesToTheEngineForItsFormat(t *testing.T) {
	for backend, layer := range map[string]policy.WasmLayer{"wasm": moduleLayer, "component": componentLayer} {
		d, _ := admitWithLayer(t, "backends = ['gvisor', 'wasm', 'component']", layer)
		require.Empty(t, d.Violations)
		assert.Equal(t, []string{backend, "/dev/wasm-layer", layer.Digest}, []string{d.Backend.Name, d.Module, d.WasmLayer})
		assert.Contains(t, d.Changes,
			"mounted the image's Wasm layer "+layer.Digest+" read-only at /dev/wasm-layer, to run as tool.wasm")
	}

	d, _ := admitWithLayer(t, "backends = ['gvisor', 'wasm']", componentLayer)
	require.Equal(t, []string{"backend.none"}, checksOf(d.Violations))
	assert.Contains(t, d.Violations[0].Message, "cannot run the WebAssembly component")

	d, _ = admitWithLayer(t, "backends = ['gvisor', 'wasm']", policy.WasmLayer{})
	assert.Equal(t, []string{"gvisor", ""}, []string{d.Backend.Name, d.WasmLayer})
}

func TestOnlyAContainerThatNeedsAWasmLayerAsksForIt(t *testing.T) {
	hasProgram := func(r *policy.Request) {
		host(r).Entry = func(_ int, path string) (policy.Entry, error) {
			if path == "/tool.wasm" {
				return policy.Entry{}, nil
			}
			return policy.Entry{Mode: fs.ModeDir}, nil
		}
	}
	const runwasi = "\n[backends.runwasi]\nshim = 'io.containerd.wasmtime.v1'\nisolation = 'container'"
	for name, c := range map[string]struct {
		settings string
		change   change
	}{
		"it has its program":       {"backends = ['gvisor', 'wasm']", hasProgram},
		"it is refused anyway":     {"backends = ['wasm']", bind("/etc")},
		"it names another backend": {"backends = ['wasm', 'gvisor']", annotate(policy.AnnotationBackend, "gvisor")},
		"no backend takes Wasm":    {"backends = ['gvisor', 'v8']", all()},
		"another shim comes first": {"backends = ['runwasi', 'wasm']" + runwasi, all()},
	} {
		d, asked := admitWithLayer(t, c.settings, moduleLayer, c.change)
		assert.False(t, asked, name)
		assert.Empty(t, d.WasmLayer, name)
	}
}

func TestAnUnusableWasmLayerIsRefused(t *testing.T) {
	for message, c := range map[string]struct {
		layer  policy.WasmLayer
		change change
	}{
		"it is damaged; pull it":       {policy.WasmLayer{Problem: "it is damaged; pull it"}, all()},
		"neither a WebAssembly module": {policy.WasmLayer{Digest: "sha256:3", Header: []byte("\x7fELF")}, all()},
		"is in the mount /dev;":        {moduleLayer, mount("bind", "/srv/work", "/dev", "rbind")},
	} {
		d, _ := admitWithLayer(t, "backends = ['wasm']\nmode = 'audit'", c.layer, c.change)
		require.Equal(t, []string{"image.wasm-layer"}, checksOf(d.Violations), message)
		assert.Contains(t, d.Violations[0].Message, message)
	}
}
