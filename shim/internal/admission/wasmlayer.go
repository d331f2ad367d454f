package admission

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/names"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/wasmlayer"
)

// WasmLayerOf returns a [policy.Host.WasmLayer] for a request to the containerd at address. Its first call copies the layer.
func WasmLayerOf(ctx context.Context, address string, req *policy.Request) func() policy.WasmLayer {
	return sync.OnceValue(func() policy.WasmLayer {
		layer, err := copyWasmLayer(ctx, address, req)
		if err != nil {
			// The image is most likely an ordinary one, whose backend reports a missing program as clients expect.
			log.G(ctx).WithError(err).WithField("id", req.ID).Warn("could not look for a Wasm layer in the container's image")
		}
		return layer
	})
}

func copyWasmLayer(ctx context.Context, address string, req *policy.Request) (policy.WasmLayer, error) {
	container := &wasmlayer.Container{
		Address:        address,
		Namespace:      req.Namespace,
		ID:             req.ID,
		DockerManifest: names.DockerManifest(names.DockerDir(req)),
	}
	path := wasmLayerCopy(req.Bundle)
	report, err := wasmlayer.Copy(ctx, container, path)
	if err != nil || report.Digest == "" {
		return policy.WasmLayer{Problem: report.Problem}, err
	}

	source, err := mounts.Open(path, false)
	if err != nil {
		return policy.WasmLayer{}, err
	}
	defer source.Close()
	return policy.WasmLayer{Digest: report.Digest, Header: source.Header("/")}, nil
}

// wasmLayerCopy is in the bundle's work directory, which is on disk, and which no workload may mount. containerd removes it
// with the bundle: after a Delete, a failed Create or a crash of the shim.
func wasmLayerCopy(bundle string) string {
	return filepath.Join(bundle, "work", "wasm-layer")
}

// mountWasmLayer gives an engine the layer that the policy has chosen as its program.
func (r *Result) mountWasmLayer() error {
	if r.WasmLayer == "" {
		return nil
	}
	if err := r.replaceSource(r.addBindMount(r.Module, "ro"), wasmLayerCopy(r.request.Bundle)); err != nil {
		return fmt.Errorf("mount the Wasm layer: %w", err)
	}
	return nil
}
