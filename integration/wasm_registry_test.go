package integration

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"regexp"
	"strings"
	"sync"
	"testing"
)

const (
	imageManifestType = "application/vnd.oci.image.manifest.v1+json"
	imageConfigType   = "application/vnd.oci.image.config.v1+json"
	wasmConfigType    = "application/vnd.wasm.config.v0+json"
	wasmLayerType     = "application/wasm"
	runwasiLayerType  = "application/vnd.bytecodealliance.wasm.component.layer.v0+wasm"
)

// blob is a manifest, a config or a layer.
type blob struct{ mediaType, data string }

func (b blob) digest() string { return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(b.data))) }

// wasmRegistry is a registry on loopback, which every client may reach without TLS.
type wasmRegistry struct {
	host string
	// blobs holds each blob by its digest, and each manifest by its tag too.
	blobs sync.Map
}

func newWasmRegistry(t *testing.T) *wasmRegistry {
	r := &wasmRegistry{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/v2/" {
			return
		}
		stored, found := r.blobs.Load(path.Base(request.URL.Path))
		if !found {
			http.NotFound(w, request)
			return
		}
		content := stored.(blob)
		w.Header().Set("Content-Type", content.mediaType)
		w.Header().Set("Docker-Content-Digest", content.digest())
		w.Header().Set("Content-Length", fmt.Sprint(len(content.data)))
		_, _ = w.Write([]byte(content.data))
	}))
	t.Cleanup(server.Close)
	r.host = server.Listener.Addr().String()
	return r
}

// serveCRI exempts the registry from the mirror that configureCRI sets for all others.
func (r *wasmRegistry) serveCRI(t *testing.T, d *daemon) {
	hostsDir := regexp.MustCompile(`registry.config_path = "(.*)"`).FindStringSubmatch(d.cri)[1]
	writeFile(t, path.Join(hostsDir, r.host, "hosts.toml"), fmt.Sprintf("server = 'http://%s'\n", r.host))
}

// store adds a blob, and returns its OCI descriptor with any more fields.
func (r *wasmRegistry) store(b blob, fields string) string {
	r.blobs.Store(b.digest(), b)
	return fmt.Sprintf(`{"mediaType":%q,"digest":%q,"size":%d%s}`, b.mediaType, b.digest(), len(b.data), fields)
}

// tag names a manifest or an index, and returns the image's reference.
func (r *wasmRegistry) tag(tag string, manifest blob) string {
	r.store(manifest, "")
	r.blobs.Store(tag, manifest)
	return r.host + "/tool:" + tag
}

func (r *wasmRegistry) manifest(config blob, layers ...blob) blob {
	var descriptors []string
	for _, layer := range layers {
		descriptors = append(descriptors, r.store(layer, ""))
	}
	return blob{imageManifestType, fmt.Sprintf(`{"schemaVersion":2,"mediaType":%q,"config":%s,"layers":[%s]}`,
		imageManifestType, r.store(config, ""), strings.Join(descriptors, ","))}
}

// index returns an index of manifests, which are given by their platforms.
func (r *wasmRegistry) index(manifests map[string]blob) blob {
	const indexType = "application/vnd.oci.image.index.v1+json"
	var descriptors []string
	for platform, manifest := range manifests {
		system, architecture, _ := strings.Cut(platform, "/")
		field := fmt.Sprintf(`,"platform":{"os":%q,"architecture":%q}`, system, architecture)
		descriptors = append(descriptors, r.store(manifest, field))
	}
	return blob{indexType, fmt.Sprintf(`{"schemaVersion":2,"mediaType":%q,"manifests":[%s]}`,
		indexType, strings.Join(descriptors, ","))}
}

// busybox returns a manifest of the ordinary test image.
func (r *wasmRegistry) busybox(t *testing.T) blob {
	config := blob{imageConfigType, shell(t, "tar -xOf "+imageArchive+" config.json")}
	return r.manifest(config, blob{"application/vnd.oci.image.layer.v1.tar", shell(t, "tar -xOf "+imageArchive+" layer.tar")})
}

// artifact returns a manifest in the CNCF's layout.
func (r *wasmRegistry) artifact(wasm string) blob {
	return r.manifest(artifactConfig(wasm), blob{wasmLayerType, wasm})
}

// artifactConfig returns a config in the CNCF's layout, which has no entrypoint and no root filesystem.
func artifactConfig(wasm string) blob {
	return blob{wasmConfigType, fmt.Sprintf(`{"created":"2026-01-01T00:00:00Z","author":null,"architecture":"wasm",`+
		`"os":"wasip2","layerDigests":[%q],"component":null}`, blob{data: wasm}.digest())}
}

// runwasiImage returns a manifest in runwasi's layout. The label tells its config from that of an image with other layers.
func (r *wasmRegistry) runwasiImage(layers ...blob) blob {
	var digests string
	for _, layer := range layers {
		digests += strings.TrimPrefix(layer.digest(), "sha256:")
	}
	config := fmt.Sprintf(`{"architecture":"wasm","os":"wasip1","rootfs":{"type":"layers","diff_ids":[]},`+
		`"config":{"Entrypoint":["tool.wasm"],"Labels":{"containerd.runwasi.layers":"%x"}}}`, sha256.Sum256([]byte(digests)))
	return r.manifest(blob{imageConfigType, config}, layers...)
}
