package integration

import (
	"encoding/binary"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"
)

// toolComponent is built from component/. It takes several seconds to compile, so a test that empties the cache or
// changes the engine uses a minimal component where it can.
var toolComponent = filepath.Join(toolsDir, "tool.component.wasm")

// componentHost returns a host whose profile has the component backend and the given settings, and the image of toolComponent.
func componentHost(t testing.TB, d *daemon, namespace, settings string) *host {
	return newHost(t, d, namespace).withProfile("component", settings).withProgram(toolComponent)
}

// withProgram gives the host the image toolImage, which has nothing but the given file, as /tool.wasm.
func (h *host) withProgram(file string) *host {
	archive := filepath.Join(h.TempDir(), "tool.tar")
	require.Zero(h, runCommand(nil, "./mkimage", archive, file).code)
	require.Zero(h, h.ctr(nil, "image", "import", "--local", archive).code)
	h.image = must(h.client.GetImage(h.ctx, toolImage))
	return h
}

// These are bodies for a minimal component's run function.
const (
	runSucceeds         = "\x41\x00"                 // i32.const 0
	runFails            = "\x41\x01"                 // i32.const 1
	runTraps            = "\x00"                     // unreachable
	runSpins            = "\x03\x40\x0c\x00\x0b\x00" // loop, br 0, end, unreachable
	runRecurses         = "\x10\x00"                 // call 0
	runReadsOutOfBounds = "\x41\x00\x28\x02\x00"     // i32.const 0, i32.load
	// This is (drop (memory.grow 8192)) (memory.fill 0 1 0x2000_0000), which uses 512 MiB.
	runFillsMemory = "\x41\x80\xc0\x00\x40\x00\x1a" + "\x41\x00\x41\x01\x41\x80\x80\x80\x80\x02\xfc\x0b\x00" + runSucceeds
)

// minimalComponent returns a component of about 120 bytes that exports wasi:cli/run, and imports nothing.
func minimalComponent(body string) string {
	return componentExporting("wasi:cli/run@0.2.0", body)
}

// componentExporting returns a component that exports an interface with one function, run. The format is described in
// https://github.com/WebAssembly/component-model/blob/main/design/mvp/Binary.md.
func componentExporting(name, body string) string {
	module := "\x00asm\x01\x00\x00\x00" +
		wasmSection(1, "\x01\x60\x00\x01\x7f") + // (type (func (result i32)))
		wasmSection(3, "\x01\x00") + // (func (type 0))
		wasmSection(5, "\x01\x00\x00") + // (memory 0)
		wasmSection(7, "\x01\x03run\x00\x00") + // (export "run" (func 0))
		wasmSection(10, "\x01"+lengthPrefixed("\x00"+body+"\x0b"))
	return "\x00asm\x0d\x00\x01\x00" +
		wasmSection(1, module) +
		wasmSection(2, "\x01\x00\x00\x00") + // (core instance (instantiate 0))
		wasmSection(7, "\x02\x6a\x00\x00\x40\x00\x00\x00") + // (type (result)) (type (func (result 0)))
		wasmSection(6, "\x01\x00\x00\x01\x00\x03run") + // (alias core export 0 "run" (core func))
		wasmSection(8, "\x01\x00\x00\x00\x00\x01") + // (canon lift (core func 0) (func (type 1)))
		wasmSection(5, "\x01\x01\x01\x00\x03run\x01\x00") + // (instance (export "run" (func 0)))
		wasmSection(11, "\x01\x00"+lengthPrefixed(name)+"\x05\x00\x00") // (export NAME (instance 0))
}

// componentImporting returns a minimal component that also imports an interface with one function.
func componentImporting(name string) string {
	return minimalComponent(runSucceeds) +
		wasmSection(7, "\x01\x42\x02\x01\x40\x00\x01\x00\x04\x00\x03get\x01\x00") + // (type (instance (export "get" (func))))
		wasmSection(10, "\x01\x00"+lengthPrefixed(name)+"\x05\x02") // (import NAME (instance (type 2)))
}

func wasmSection(id byte, contents string) string {
	return string([]byte{id}) + lengthPrefixed(contents)
}

func lengthPrefixed(text string) string {
	return string(binary.AppendUvarint(nil, uint64(len(text)))) + text
}

// withComponent makes the given component the container's program, /c.wasm.
func withComponent(t testing.TB, component string) oci.SpecOpts {
	return oci.Compose(bind(writeFile(t, t.TempDir()+"/c.wasm", component), "/c.wasm", "ro"), oci.WithProcessArgs("/c.wasm"))
}

// withEngine returns the table that names the component backend's library.
func withEngine(path string) string {
	return fmt.Sprintf("[backends.component]\npath = %q\n", path)
}
