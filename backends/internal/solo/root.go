package solo

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs/rootspec"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// tmpfsOptions are the options of a tmpfs that the runner takes from the spec.
var tmpfsOptions = []string{"size", "mode", "uid", "gid", "nr_inodes"}

// Files translates the admitted spec for package rootfs. For an ephemeral root, it also mounts the writable layer. So it
// must come before Create, whose runner starts with a copy of the mount namespace.
func Files(req *backends.CreateRequest) (rootspec.Files, error) {
	root, err := oci.Root(req)
	if err != nil {
		return rootspec.Files{}, err
	}
	spec := req.Decision.Spec
	return rootspec.Files{
		Root:          *root,
		Mounts:        runnerMounts(spec.Mounts),
		MaskedPaths:   spec.Linux.MaskedPaths,
		ReadonlyPaths: spec.Linux.ReadonlyPaths,
		Scratch:       req.Bundle,
	}, nil
}

// runnerMounts returns the bind and tmpfs mounts. It drops the others, since a runner gives no /proc, /sys or devices.
func runnerMounts(specMounts []specs.Mount) []rootspec.Mount {
	var mounts []rootspec.Mount
	for _, m := range specMounts {
		mount := rootspec.Mount{Destination: filepath.Join("/", m.Destination), ReadOnly: policy.ReadOnly(m)}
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
