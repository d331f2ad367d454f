package wasm

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// tmpfsOptions are the options of a tmpfs that the runner takes from the spec.
var tmpfsOptions = []string{"size", "mode", "uid", "gid", "nr_inodes"}

// runnerConfig translates the admitted spec for the runner. For an ephemeral root, it also mounts the writable layer.
func runnerConfig(req *backends.CreateRequest, cacheDir string) (*protocol.Config, error) {
	root, err := oci.Root(req)
	if err != nil {
		return nil, err
	}
	spec := req.Decision.Spec
	return &protocol.Config{
		Module:        req.Decision.Module,
		Process:       spec.Process,
		Root:          *root,
		Mounts:        runnerMounts(spec.Mounts),
		MaskedPaths:   spec.Linux.MaskedPaths,
		ReadonlyPaths: spec.Linux.ReadonlyPaths,
		Scratch:       req.Bundle,
		Cache:         cacheDir,
	}, nil
}

// runnerMounts returns the bind and tmpfs mounts. It drops the others, since WASI has no /proc, /sys or devices.
func runnerMounts(specMounts []specs.Mount) []protocol.Mount {
	var mounts []protocol.Mount
	for _, m := range specMounts {
		mount := protocol.Mount{Destination: filepath.Join("/", m.Destination), ReadOnly: policy.ReadOnly(m)}
		switch {
		case policy.IsBind(m):
			mount.Source = m.Source
			mount.Recursive = slices.Contains(m.Options, "rbind")
			mount.Slave = slices.Contains(m.Options, "rslave")
		case m.Type == "tmpfs":
			mount.Options = slices.DeleteFunc(slices.Clone(m.Options), func(option string) bool {
				key, _, _ := strings.Cut(option, "=")
				return !slices.Contains(tmpfsOptions, key)
			})
		default:
			continue
		}
		mounts = append(mounts, mount)
	}
	return mounts
}
