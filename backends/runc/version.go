package runc

import (
	"context"

	gorunc "github.com/containerd/go-runc"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
)

// cachedVersion returns the version that a runc binary reports, and caches it in cacheDir.
func cachedVersion(ctx context.Context, program, cacheDir string) (string, error) {
	return oci.AskOnce(program, cacheDir, "version", func() (string, error) {
		runc := gorunc.Runc{Command: program}
		version, err := runc.Version(ctx)
		return version.Runc, err
	})
}
