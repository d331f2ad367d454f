package oci

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// Root returns the root that a container is to have, by its absolute path.
func Root(req *backends.CreateRequest) (*specs.Root, error) {
	root := *req.Decision.Spec.Root
	if !filepath.IsAbs(root.Path) {
		root.Path = filepath.Join(req.Bundle, root.Path)
	}
	if req.Decision.Ephemeral && !root.Readonly {
		return mountEphemeral(req.Bundle, root)
	}
	return &root, nil
}

// mountEphemeral lays a writable layer over root that containerd throws away
// with the bundle's work folder. It is mounted on the bundle's rootfs, which
// the task service unmounts.
func mountEphemeral(bundle string, root specs.Root) (*specs.Root, error) {
	lower := root.Path
	var st unix.Stat_t
	if err := unix.Stat(lower, &st); err != nil {
		return nil, fmt.Errorf("stat %s: %w", lower, err)
	}
	target := filepath.Join(bundle, "rootfs")
	upper, work := filepath.Join(bundle, "work", "ephemeral", "upper"), filepath.Join(bundle, "work", "ephemeral", "work")
	for _, dir := range []string{target, upper, work} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
	}
	// The top of an overlay has the owner and mode of its upper folder.
	if err := errors.Join(unix.Chown(upper, int(st.Uid), int(st.Gid)), unix.Chmod(upper, st.Mode&0o7777)); err != nil {
		return nil, err
	}
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", lower, upper, work)
	if err := unix.Mount("overlay", target, "overlay", 0, options); err != nil {
		return nil, fmt.Errorf("mount an ephemeral root, which needs containerd's root on a filesystem that overlayfs can write to: %w", err)
	}
	root.Path = target
	return &root, nil
}
