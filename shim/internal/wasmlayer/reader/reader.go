// Package reader is the helper that finds a container's Wasm layer in containerd's content store, and copies it out.
// It changes nothing in containerd. Only the bulkhead command links it.
package reader

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdprobe"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/wasmlayer"
)

// maxLayerSize is the size of the largest module that the wasm backend loads.
const maxLayerSize = 512 << 20

// layerTypes are the media types of a Wasm layer, in the CNCF's layout and in runwasi's. Both serve for modules and components.
var layerTypes = []string{"application/wasm", "application/vnd.bytecodealliance.wasm.component.layer.v0+wasm"}

// Serve answers the shim that started this process.
func Serve(ctx context.Context) error {
	conn := wasmlayer.Protocol.Connect()
	container, err := conn.ReadConfig()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		// The shim never says to proceed, so this returns once it has died or given up.
		_ = conn.AwaitProceed()
		cancel()
	}()

	client, err := ctdprobe.Connect(container.Address)
	if err != nil {
		conn.Fail(err)
		return err
	}
	defer client.Close()

	output := os.NewFile(wasmlayer.OutputFD, "the layer's copy")
	defer output.Close()
	report, err := copyLayer(ctx, &containerd{conn: client, namespace: container.Namespace}, container, output)
	if err != nil {
		conn.Fail(err)
		return err
	}
	return conn.Report(report)
}

// copyLayer fails only if it cannot tell whether the image has a Wasm layer. Any later failure is in the report.
func copyLayer(ctx context.Context, s store, container *wasmlayer.Container, output io.Writer) (wasmlayer.Report, error) {
	image, err := findImage(ctx, s, container)
	if err != nil {
		return wasmlayer.Report{}, err
	}
	manifests, err := image.wasmManifests(ctx, s)
	if err != nil || len(manifests) == 0 {
		return wasmlayer.Report{}, err
	}

	layer, err := image.chooseLayer(ctx, s, manifests)
	if err == nil {
		err = copyBlob(ctx, s, layer, maxLayerSize, output)
	}
	if errdefs.IsNotFound(err) || errors.Is(err, errDamaged) {
		err = fmt.Errorf("%w; remove the image and pull it again", err)
	}
	if err != nil {
		return wasmlayer.Report{Problem: err.Error()}, nil //nolint:nilerr // The shim refuses the container.
	}
	return wasmlayer.Report{Digest: layer.Digest.String()}, nil
}

func wasmLayers(manifest *ocispec.Manifest) []ocispec.Descriptor {
	return slices.DeleteFunc(slices.Clone(manifest.Layers), func(layer ocispec.Descriptor) bool {
		return !slices.Contains(layerTypes, layer.MediaType)
	})
}

// chooseLayer returns the one Wasm layer of the manifests, if it is sure to be of the image that the client meant.
func (i *image) chooseLayer(ctx context.Context, s store, manifests []*ocispec.Manifest) (ocispec.Descriptor, error) {
	if i.replaced {
		return ocispec.Descriptor{}, fmt.Errorf(
			"%s is no longer the image that the container was made from; remove the container and make it again", i.name)
	}
	if len(manifests) > 1 {
		return ocispec.Descriptor{}, fmt.Errorf(
			"the image has a Wasm layer for each of %d platforms; name one platform's manifest by its digest", len(manifests))
	}
	manifest := manifests[0]
	layers := wasmLayers(manifest)
	if len(layers) > 1 {
		return ocispec.Descriptor{}, fmt.Errorf("the image has %d Wasm layers; link or compose them into one", len(layers))
	}
	layer := layers[0]
	if layer.Size > maxLayerSize {
		return layer, fmt.Errorf("the Wasm layer has %d bytes; make it at most %d MiB", layer.Size, maxLayerSize>>20)
	}
	if i.configDigest != "" {
		return layer, checkConfigNamesLayer(ctx, s, manifest, layer)
	}
	return layer, nil
}

// checkConfigNamesLayer is for CRI, which takes all images with the same config for one image. If the config did not depend
// on the layer, whoever can have an image pulled could replace the program of another's pod.
func checkConfigNamesLayer(ctx context.Context, s store, manifest *ocispec.Manifest, layer ocispec.Descriptor) error {
	config, err := readDocument(ctx, s, manifest.Config)
	if err != nil {
		return err
	}
	// The CNCF's layout lists the digest in layerDigests. runwasi's has a label with a hash of all the layers' digests.
	var all strings.Builder
	for _, l := range manifest.Layers {
		all.WriteString(l.Digest.Encoded())
	}
	for _, mention := range []digest.Digest{layer.Digest, digest.FromString(all.String())} {
		if bytes.Contains(config, []byte(mention.Encoded())) {
			return nil
		}
	}
	return fmt.Errorf("the image's config does not name its Wasm layer %s, so CRI cannot tell it from an image with another; "+
		"put that digest in a label of the config", layer.Digest)
}
