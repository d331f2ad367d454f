package oci

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// Root returns the container's root file system, with an absolute path. If the root is to be ephemeral, Root mounts an
// overlay for it.
func Root(req *backends.CreateRequest) (*specs.Root, error) {
	root := *req.Decision.Spec.Root
	if !filepath.IsAbs(root.Path) {
		root.Path = filepath.Join(req.Bundle, root.Path)
	}
	if !req.Decision.Ephemeral || root.Readonly {
		return &root, nil
	}

	overlay, err := mountEphemeral(req.Bundle, root.Path)
	if err != nil {
		return nil, err
	}
	root.Path = overlay
	return &root, nil
}

// mountEphemeral mounts an overlay of lower on the bundle's rootfs directory, and returns that path. The task service
// unmounts it. The upper layer is in the bundle's work directory, which containerd deletes with the task.
func mountEphemeral(bundle, lower string) (string, error) {
	var lowerStat unix.Stat_t
	if err := unix.Stat(lower, &lowerStat); err != nil {
		return "", fmt.Errorf("stat %s: %w", lower, err)
	}

	target := filepath.Join(bundle, "rootfs")
	upper := filepath.Join(bundle, "work", "ephemeral", "upper")
	work := filepath.Join(bundle, "work", "ephemeral", "work")
	for _, dir := range []string{target, upper, work} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return "", err
		}
	}

	// The root directory of an overlay takes its owner and mode from the upper directory.
	if err := unix.Chown(upper, int(lowerStat.Uid), int(lowerStat.Gid)); err != nil {
		return "", err
	}
	if err := unix.Chmod(upper, lowerStat.Mode&0o7777); err != nil {
		return "", err
	}

	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, upper, work)
	if err := unix.Mount("overlay", target, "overlay", 0, options); err != nil {
		return "", fmt.Errorf("mount an ephemeral root, "+
			"which needs containerd's root on a filesystem that overlayfs can write to: %w", err)
	}
	return target, nil
}
