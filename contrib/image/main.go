// Command image packs an installation's directory as an OCI archive, with no container engine.
//
// The archive depends only on the files' names, contents and execute bits, so the same files give the same digest.
package main

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// installDir is where the image has the directory's files.
const installDir = "opt/bulkhead"

var architectures = map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}

func main() {
	if len(os.Args) != 4 {
		fmt.Fprintln(os.Stderr, "usage: image DIRECTORY REPOSITORY:TAG OUTPUT.tar")
		os.Exit(2)
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(dir, reference, output string) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return err
	}
	architecture, err := checkPrograms(dir)
	if err != nil {
		return err
	}
	platform := v1.Platform{OS: "linux", Architecture: architecture}
	image, err := buildImage(dir, platform, tag.TagStr())
	if err != nil {
		return err
	}
	if err := writeArchive(output, image, platform, tag); err != nil {
		return err
	}
	digest, err := image.Digest()
	if err != nil {
		return err
	}
	fmt.Println(reference, digest)
	return nil
}

// componentHost is the one program that is linked dynamically. It runs only on a node that has wasmtime's library, which needs
// glibc anyway.
const componentHost = "bulkhead-component"

// checkPrograms returns the architecture of the programs in dir. They must be static, since they run on any
// distribution and in an image with no libraries.
func checkPrograms(dir string) (architecture string, err error) {
	err = filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.IsDir() || !isExecutable(info) {
			return err
		}
		found, err := staticArchitecture(path)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		if architecture != "" && found != architecture {
			return fmt.Errorf("%s is for %s, and other programs are for %s; run make clean", path, found, architecture)
		}
		architecture = found
		return nil
	})
	if err == nil && architecture == "" {
		err = fmt.Errorf("%s has no programs; run make stage", dir)
	}
	return architecture, err
}

func staticArchitecture(path string) (string, error) {
	program, err := elf.Open(path)
	if err != nil {
		return "", err
	}
	defer program.Close()
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP && filepath.Base(path) != componentHost {
			return "", errors.New("it is linked dynamically; build it with CGO_ENABLED=0")
		}
	}
	architecture, known := architectures[program.Machine]
	if !known {
		return "", fmt.Errorf("it is for %s; build it for amd64 or arm64", program.Machine)
	}
	return architecture, nil
}

func buildImage(dir string, platform v1.Platform, version string) (v1.Image, error) {
	var files bytes.Buffer
	if err := writeTar(&files, dir, installDir); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil }
	layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}

	base := mutate.MediaType(empty.Image, types.OCIManifestSchema1)
	base = mutate.ConfigMediaType(base, types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS:           platform.OS,
		Architecture: platform.Architecture,
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"bulkhead"},
			Env:        []string{"PATH=/" + installDir + "/bin"},
			Labels: map[string]string{
				"org.opencontainers.image.title":   "bulkhead",
				"org.opencontainers.image.version": version,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}

// writeArchive writes a tar file of an OCI image layout.
func writeArchive(output string, image v1.Image, platform v1.Platform, tag name.Tag) error {
	dir, err := os.MkdirTemp("", "bulkhead-image-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	index, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	// containerd names an imported image by the first annotation, and skopeo finds it by the second.
	names := map[string]string{
		"io.containerd.image.name":          tag.String(),
		"org.opencontainers.image.ref.name": tag.TagStr(),
	}
	if err := index.AppendImage(image, layout.WithPlatform(platform), layout.WithAnnotations(names)); err != nil {
		return err
	}

	file, err := os.Create(output)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := writeTar(file, dir, ""); err != nil {
		return err
	}
	return file.Close()
}
