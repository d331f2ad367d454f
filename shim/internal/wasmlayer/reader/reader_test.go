package reader

import (
	"bytes"
	"context"
	"encoding/json"
	"slices"
	"testing"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/wasmlayer"
)

const module = "\x00asm\x01\x00\x00\x00"

// fakeStore has one container, whose root filesystem is empty, and one image, which has every name.
type fakeStore struct {
	record *containersapi.Container
	target ocispec.Descriptor
	blobs  map[digest.Digest][]byte
}

func newFakeStore() *fakeStore {
	return &fakeStore{record: &containersapi.Container{Image: "tool"}, blobs: map[digest.Digest][]byte{}}
}

func (s *fakeStore) container(context.Context, string) (*containersapi.Container, error) {
	return s.record, nil
}

func (s *fakeStore) imageTarget(context.Context, string) (ocispec.Descriptor, error) {
	return s.target, nil
}

func (s *fakeStore) snapshotParent(context.Context, string, string) (string, error) {
	return "", nil
}

func (s *fakeStore) statBlob(_ context.Context, blob digest.Digest) error {
	if _, found := s.blobs[blob]; !found {
		return errdefs.ErrNotFound
	}
	return nil
}

func (s *fakeStore) readBlob(ctx context.Context, blob digest.Digest, write func([]byte) error) error {
	for chunk := range slices.Chunk(s.blobs[blob], 4) {
		if err := write(chunk); err != nil {
			return err
		}
	}
	return s.statBlob(ctx, blob)
}

func (s *fakeStore) add(mediaType, data string) ocispec.Descriptor {
	s.blobs[digest.FromString(data)] = []byte(data)
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromString(data), Size: int64(len(data))}
}

func (s *fakeStore) addManifest(t testing.TB, config ocispec.Descriptor, layers ...ocispec.Descriptor) ocispec.Descriptor {
	data, err := json.Marshal(ocispec.Manifest{Config: config, Layers: layers})
	require.NoError(t, err)
	return s.add(ocispec.MediaTypeImageManifest, string(data))
}

func (s *fakeStore) addIndex(t testing.TB, manifests ...ocispec.Descriptor) ocispec.Descriptor {
	data, err := json.Marshal(ocispec.Index{Manifests: manifests})
	require.NoError(t, err)
	return s.add(ocispec.MediaTypeImageIndex, string(data))
}

// madeByCRI makes the container one of CRI's, of the image with the given ID.
func (s *fakeStore) madeByCRI(id digest.Digest) {
	s.record.Extensions = map[string]*anypb.Any{criExtension: {Value: []byte(`{"Metadata":{"ImageRef":"` + id + `"}}`)}}
}

func (s *fakeStore) copy(t testing.TB) (wasmlayer.Report, string, error) {
	var output bytes.Buffer
	report, err := copyLayer(t.Context(), s, &wasmlayer.Container{}, &output)
	return report, output.String(), err
}

func TestNoMoreThanALayersSizeIsWritten(t *testing.T) {
	s := newFakeStore()
	layer := s.add(layerTypes[0], module)
	s.target = s.addManifest(t, s.add("", "{}"), layer)
	s.blobs[layer.Digest] = []byte(module + "more than it has")

	report, output, err := s.copy(t)
	require.NoError(t, err)
	assert.Contains(t, report.Problem, "does not match its digest and size")
	assert.Empty(t, report.Digest)
	assert.Equal(t, module, output)
}

func TestAnIndexMayRepeatAManifestAndLackOthers(t *testing.T) {
	s := newFakeStore()
	layer := s.add(layerTypes[0], module)
	manifest := s.addManifest(t, s.add("", "{}"), layer)
	s.target = s.addIndex(t, ocispec.Descriptor{Digest: digest.FromString("not pulled")}, manifest, manifest)

	report, output, err := s.copy(t)
	require.NoError(t, err)
	assert.Equal(t, wasmlayer.Report{Digest: layer.Digest.String()}, report)
	assert.Equal(t, module, output)

	s.target = s.addIndex(t, slices.Repeat([]ocispec.Descriptor{manifest}, maxIndexEntries+1)...)
	_, _, err = s.copy(t)
	assert.ErrorContains(t, err, "more than 256 entries")
}

// An index gets its ID from the config for the host's platform, and can have anything in its other manifests.
func TestCRIGetsOnlyTheLayerThatItsImageIDStandsFor(t *testing.T) {
	s := newFakeStore()
	layer := s.add(layerTypes[0], module)
	other := s.add(layerTypes[0], module+"other")
	config := s.add("", `{"config":{"Labels":{"any":"`+layer.Digest.String()+`"}}}`)
	otherManifest := s.addManifest(t, s.add("", `{"layerDigests":["`+other.Digest.String()+`"]}`), other)
	s.madeByCRI(config.Digest)

	s.target = s.addIndex(t, otherManifest, s.addManifest(t, config, layer))
	_, output, err := s.copy(t)
	require.NoError(t, err)
	assert.Equal(t, module, output)

	s.target = s.addIndex(t, otherManifest, s.addManifest(t, config))
	report, output, err := s.copy(t)
	require.NoError(t, err)
	assert.Zero(t, report)
	assert.Empty(t, output)
}

func FuzzOnlyAVerifiedLayerIsReported(f *testing.F) {
	newStore := func(t testing.TB) (s *fakeStore, config, manifest ocispec.Descriptor) {
		s = newFakeStore()
		config = s.add("", `{"layerDigests":["`+digest.FromString(module).String()+`"]}`)
		return s, config, s.addManifest(t, config, s.add(layerTypes[0], module))
	}
	seeds, _, manifest := newStore(f)
	for _, byCRI := range []bool{false, true} {
		f.Add(string(seeds.blobs[manifest.Digest]), false, byCRI)
		f.Add(string(seeds.blobs[seeds.addIndex(f, manifest).Digest]), true, byCRI)
		f.Add(`{"layers":[{"mediaType":"application/wasm","digest":"md5","size":-1}]}`, false, byCRI)
	}

	f.Fuzz(func(t *testing.T, document string, isIndex, byCRI bool) {
		s, config, _ := newStore(t)
		s.target = s.add(ocispec.MediaTypeImageManifest, document)
		if isIndex {
			s.target.MediaType = ocispec.MediaTypeImageIndex
		}
		if byCRI {
			s.madeByCRI(config.Digest)
		}
		if report, output, _ := s.copy(t); report.Digest != "" {
			assert.Equal(t, wasmlayer.Report{Digest: digest.FromString(output).String()}, report)
		}
	})
}
