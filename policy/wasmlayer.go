package policy

import "slices"

// wasmLayerPath is where a container gets its image's Wasm layer. It is not the program's own path, where the mount point
// could be made in a client's volume, or stay in the root as an empty program for the container's next run.
const wasmLayerPath = "/dev/wasm-layer"

// WasmLayer is a WebAssembly module or component that an image has as a layer of its own, outside its root filesystem.
// The zero value means that there is none.
type WasmLayer struct {
	Digest string
	// Header has the layer's first 8 or more bytes, or all of a shorter one.
	Header []byte
	// Problem is set, in place of the other fields, if the image has such a layer that cannot be used. It includes the fix.
	Problem string
}

// findWasmLayer makes the image's Wasm layer the program of a container that has no other. Asking the host is expensive, so
// it is done only for a container that could not start otherwise.
func (a *admission) findWasmLayer() {
	if a.program.path != "" || a.host.WasmLayer == nil || a.isPause() || !a.verdict.Admitted() || !a.wasmGoesToEngine() {
		return
	}
	layer := a.host.WasmLayer()
	format := wasmFormat(layer.Header)
	switch {
	case layer.Problem != "":
		a.refuse("image.wasm-layer", "%s", layer.Problem)
		return
	case layer.Digest == "":
		return
	case format == nil:
		a.refuse("image.wasm-layer", "the Wasm layer %s is neither a WebAssembly module nor a component; "+
			"push the .wasm file itself, uncompressed", layer.Digest)
		return
	}

	file := a.files.resolve(wasmLayerPath)
	if file.err != nil {
		a.refuse("path.unresolved", "%s cannot be resolved (%v); fix the symlinks on the way to it", wasmLayerPath, file.err)
		return
	}
	if mount, _ := a.files.layerOf(file.path); mount != RootFS && !mountsType(a.Spec.Mounts[mount], "tmpfs") {
		a.refuse("image.wasm-layer", "the Wasm layer belongs at %s, which is in the mount %s; remove that mount",
			file.path, a.Spec.Mounts[mount].Destination)
		return
	}
	a.program = program{path: file.path, format: format, layer: layer.Digest}
}

// wasmGoesToEngine reports whether the first backend that takes WebAssembly is an engine. Another shim reads layers by itself.
func (a *admission) wasmGoesToEngine() bool {
	names := a.candidateNames()
	first := slices.IndexFunc(names, func(name string) bool {
		c := a.policy.backends[name]
		return c.WasmModules || c.WasmComponents
	})
	return first >= 0 && a.policy.backends[names[first]].isEngine()
}

// useWasmLayer has the caller mount the layer, if that is the program that an engine is to run.
func (a *admission) useWasmLayer() {
	if a.program.layer != "" {
		a.decision.WasmLayer = a.program.layer
		a.changed("mounted the image's Wasm layer %s read-only at %s, to run as %s",
			a.program.layer, a.program.path, a.process.Args[0])
	}
}
