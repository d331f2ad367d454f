package reader

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/wasmlayer"
)

const (
	// criExtension is the extension of a container in which CRI keeps its metadata. Neither an image nor a pod can set it.
	criExtension = "io.cri-containerd.container.metadata"
	// nerdctlDigestLabel is the digest that the image had when nerdctl made the container. Other clients copy an image's
	// labels to the container, so this label must never choose an image.
	nerdctlDigestLabel = "nerdctl/image-digest"

	dockerIndexType = "application/vnd.docker.distribution.manifest.list.v2+json"
	maxIndexEntries = 256
)

// image is what a container was made from, as far as its client has recorded that.
type image struct {
	name string
	// target is a manifest or an index. It is the zero value if the container has no image.
	target ocispec.Descriptor
	// replaced is whether name is known to have led to another target when the container was made.
	replaced bool
	// configDigest is the image's ID if the client is CRI.
	configDigest digest.Digest
	// snapshotter and snapshotKey name the container's root filesystem.
	snapshotter, snapshotKey string
}

func findImage(ctx context.Context, s store, container *wasmlayer.Container) (*image, error) {
	if container.DockerManifest != nil {
		found := &image{}
		return found, json.Unmarshal(container.DockerManifest, &found.target)
	}

	record, err := s.container(ctx, container.ID)
	if err != nil {
		return nil, fmt.Errorf("look up the container: %w", err)
	}
	found := &image{name: record.GetImage(), snapshotter: record.GetSnapshotter(), snapshotKey: record.GetSnapshotKey()}
	if extension := record.GetExtensions()[criExtension]; extension != nil {
		var cri struct{ Metadata struct{ ImageRef string } }
		if err := json.Unmarshal(extension.GetValue(), &cri); err != nil {
			return nil, fmt.Errorf("decode CRI's metadata: %w", err)
		}
		// CRI makes each image's ID one of its names. Unlike a tag, that cannot have moved since.
		found.name = cri.Metadata.ImageRef
		found.configDigest = digest.Digest(found.name)
	}
	if found.name == "" {
		return found, nil
	}

	found.target, err = s.imageTarget(ctx, found.name)
	if err != nil {
		return nil, fmt.Errorf("look up the image %s: %w", found.name, err)
	}
	original := record.GetLabels()[nerdctlDigestLabel]
	found.replaced = original != "" && original != found.target.Digest.String()
	return found, nil
}

// wasmManifests returns the manifests that have a Wasm layer, and that the container can have been made from.
func (i *image) wasmManifests(ctx context.Context, s store) ([]*ocispec.Manifest, error) {
	if i.target.Digest == "" {
		return nil, nil
	}
	isIndex := i.target.MediaType == ocispec.MediaTypeImageIndex || i.target.MediaType == dockerIndexType
	descriptors := []ocispec.Descriptor{i.target}
	if isIndex {
		index, err := readJSON[ocispec.Index](ctx, s, i.target)
		if err != nil {
			return nil, err
		}
		if len(index.Manifests) > maxIndexEntries {
			return nil, fmt.Errorf("the index %s has more than %d entries", i.target.Digest, maxIndexEntries)
		}
		descriptors = index.Manifests
	}

	var found []*ocispec.Manifest
	for n, descriptor := range descriptors {
		// An index may list one manifest under several platforms.
		if slices.ContainsFunc(descriptors[:n], func(d ocispec.Descriptor) bool { return d.Digest == descriptor.Digest }) {
			continue
		}
		manifest, err := i.readCandidate(ctx, s, descriptor, isIndex)
		if isIndex && errdefs.IsNotFound(err) {
			continue // That platform was not pulled.
		}
		if err != nil {
			return nil, err
		}
		if manifest != nil {
			found = append(found, manifest)
		}
	}
	return found, nil
}

// readCandidate returns nil for a manifest that has no Wasm layer, or that the container was not made from.
func (i *image) readCandidate(ctx context.Context, s store, d ocispec.Descriptor, inIndex bool) (*ocispec.Manifest, error) {
	manifest, err := readJSON[ocispec.Manifest](ctx, s, d)
	if err != nil {
		return nil, err
	}
	for _, layer := range manifest.Layers {
		if err := layer.Digest.Validate(); err != nil {
			return nil, fmt.Errorf("a layer of %s: %w", d.Digest, err)
		}
	}

	matches := true
	switch {
	case len(wasmLayers(manifest)) == 0:
		matches = false
	case i.configDigest != "":
		matches = manifest.Config.Digest == i.configDigest
	case inIndex:
		matches, err = i.couldBeMadeFrom(ctx, s, manifest)
	}
	if !matches {
		return nil, err
	}
	return manifest, nil
}

// couldBeMadeFrom reports whether a manifest was pulled, and has the container's root filesystem. containerd does not record
// a container's platform, and one made from an index's Linux image must not get the layer of its Wasm image.
func (i *image) couldBeMadeFrom(ctx context.Context, s store, manifest *ocispec.Manifest) (bool, error) {
	// A pull can fetch the manifests and configs of all platforms, but the layers of only one.
	if err := s.statBlob(ctx, wasmLayers(manifest)[0].Digest); err != nil {
		return false, err
	}
	config, err := readJSON[struct{ RootFS ocispec.RootFS }](ctx, s, manifest.Config)
	if err != nil {
		return false, err
	}
	parent, err := s.snapshotParent(ctx, i.snapshotter, i.snapshotKey)
	if err != nil {
		return false, err
	}
	return parent == identity.ChainID(config.RootFS.DiffIDs).String(), nil
}
