package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// files are a container's mounts in the guest: its shares, and its root, which
// is the image with a writable layer from the guest's disk on top.
type files struct {
	dir, layer string
	relay      *relay
	mounted    []string
	snapshot   *wire.Share
}

// mountFiles mounts the container's files, and points its spec at them.
func (a *Agent) mountFiles(ctx context.Context, name string, r *wire.Container) (_ *files, err error) {
	f := &files{dir: filepath.Join(a.Dir, name), layer: filepath.Join(a.layers(), name), snapshot: r.Snapshot}
	var streams []net.Conn
	for _, key := range r.Files {
		stream, err := a.streams.take(ctx, key)
		if err != nil {
			return nil, err
		}
		streams = append(streams, stream)
	}
	f.relay = newRelay(streams)
	defer func() {
		if err != nil {
			_ = f.remove()
		}
	}()
	if r.Spec.Root.Path, err = f.mountRoot(r.Image); err != nil {
		return nil, err
	}
	for i, share := range r.Binds {
		if r.Spec.Mounts[i].Source, err = f.mountShare(share, 0); err != nil {
			return nil, err
		}
	}
	return f, nil
}

func (f *files) mountShare(share wire.Share, flags uintptr) (string, error) {
	target := filepath.Join(f.dir, fmt.Sprint(share.Index))
	var err error
	if share.File {
		err = os.WriteFile(target, nil, 0o600)
	} else {
		err = os.MkdirAll(target, 0o700)
	}
	if err == nil {
		err = f.relay.mount(share, target, flags)
	}
	if err != nil {
		return "", fmt.Errorf("mount share %d: %w", share.Index, err)
	}
	f.mounted = append(f.mounted, target)
	return target, nil
}

func (f *files) upper() string { return filepath.Join(f.layer, "upper") }

func (f *files) mountRoot(image wire.Share) (string, error) {
	// On a writable mount, each read would cost a further request for the access time.
	lower, err := f.mountShare(image, unix.MS_RDONLY)
	if err != nil {
		return "", err
	}
	root, work := filepath.Join(f.dir, "root"), filepath.Join(f.layer, "work")
	var st unix.Stat_t
	if err := errors.Join(unix.Stat(lower, &st), os.Mkdir(root, 0o700), os.MkdirAll(f.upper(), 0o700), os.Mkdir(work, 0o700)); err != nil {
		return "", err
	}
	// The top of an overlay has the owner and mode of its upper folder.
	if err := errors.Join(unix.Chown(f.upper(), int(st.Uid), int(st.Gid)), unix.Chmod(f.upper(), st.Mode&0o7777)); err != nil {
		return "", err
	}
	// With these features off, the layer holds each changed file whole, under its own name.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=off,metacopy=off,index=off", lower, f.upper(), work)
	if err := unix.Mount("overlay", root, "overlay", 0, options); err != nil {
		return "", fmt.Errorf("mount the root: %w", err)
	}
	f.mounted = append(f.mounted, root)
	return root, nil
}

// writeBack applies the writable layer to the node's snapshot, if the container is to keep it.
func (f *files) writeBack() error {
	if f.snapshot == nil {
		return nil
	}
	snapshot, err := f.mountShare(*f.snapshot, 0)
	if err == nil {
		err = applyLayer(f.upper(), snapshot)
	}
	if err != nil {
		return fmt.Errorf("write the container's changes to its snapshot: %w", err)
	}
	return nil
}

func (f *files) remove() error {
	for _, target := range slices.Backward(f.mounted) {
		if err := unix.Unmount(target, unix.MNT_DETACH); err != nil {
			// Removing the folder now would remove the node's files.
			return fmt.Errorf("unmount %s: %w", target, err)
		}
	}
	f.relay.close()
	return errors.Join(os.RemoveAll(f.dir), os.RemoveAll(f.layer))
}
