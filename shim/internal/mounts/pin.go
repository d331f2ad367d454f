package mounts

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// Pins is a folder of bind mounts that only root can reach. A backend is given
// these paths in place of the spec's, so it mounts the files that were checked
// even if their names lead elsewhere by then.
//
// The folder must not be in a bundle: containerd removes those recursively, and
// would empty the node's folders through any pin that was left.
type Pins struct {
	dir   string
	count int
}

func pinDir(containerDir string) string { return filepath.Join(containerDir, "pins") }

// NewPins makes the pins' folder in a container's run folder. group may also
// reach them, if it is not zero: it is that of root in the container's user namespace.
func NewPins(containerDir string, group uint32) (*Pins, error) {
	dir := pinDir(containerDir)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	options := "mode=0700"
	if group != 0 {
		options = fmt.Sprintf("mode=0710,gid=%d", group)
	}
	// On a tmpfs of their own, all the pins go with one unmount, and no name in
	// the folder ever has to be removed.
	if err := unix.Mount("bulkhead", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, options); err != nil {
		return nil, fmt.Errorf("mount a tmpfs on %s: %w", dir, err)
	}
	if err := unix.Mount("", dir, "", unix.MS_PRIVATE, ""); err != nil {
		return nil, fmt.Errorf("make %s private: %w", dir, err)
	}
	return &Pins{dir: dir}, nil
}

// Add pins s and returns the path to mount in its place. With shared, mounts
// that the container makes under it reach the node, as the spec asked.
func (p *Pins) Add(s *Source, shared bool) (string, error) {
	pin := filepath.Join(p.dir, strconv.Itoa(p.count))
	p.count++
	return pin, s.attach(pin, shared)
}

// AddBoundedFile makes an empty file that can hold at most size bytes, on a tmpfs of its own.
// The tmpfs lasts as long as a container has the file mounted.
func (p *Pins) AddBoundedFile(name string, size int) (*os.File, error) {
	dir := filepath.Join(p.dir, name+".d")
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	// nr_inodes also bounds the memory that extended attributes can take.
	options := fmt.Sprintf("mode=0700,size=%d,nr_inodes=16", size)
	if err := unix.Mount("bulkhead", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return nil, fmt.Errorf("mount a tmpfs on %s: %w", dir, err)
	}
	return os.Create(filepath.Join(dir, name))
}

func networkPin(containerDir string) string { return filepath.Join(containerDir, "netns") }

// PinNetwork pins a sandbox's network namespace, and returns the path to join in its place. Unlike
// other pins it stays until Unpin, since a backend may have to clean up in there after its sandbox has ended.
func PinNetwork(containerDir string, ns *Namespace) (string, error) {
	pin := networkPin(containerDir)
	return pin, ns.attach(pin, false)
}

// attach binds s on a new file or directory.
func (s *Source) attach(pin string, shared bool) (err error) {
	if s.mode.IsDir() {
		err = unix.Mkdir(pin, 0o700)
	} else {
		err = unix.Mknod(pin, unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return fmt.Errorf("make %s: %w", pin, err)
	}
	flags := uint(unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH)
	if s.recursive {
		flags |= unix.AT_RECURSIVE
	}
	tree, err := unix.OpenTree(s.fd, "", flags)
	if err != nil {
		return fmt.Errorf("open_tree: %w", err)
	}
	defer unix.Close(tree)
	if err := unix.MoveMount(tree, "", unix.AT_FDCWD, pin, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("move_mount: %w", err)
	}
	// The copy of a shared mount is its peer. As a slave it still passes the
	// node's new mounts on to the container, but sends no unmount back.
	if !shared && s.mode.IsDir() {
		if err := unix.Mount("", pin, "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("make %s a slave: %w", pin, err)
		}
	}
	return nil
}

// Release unpins a container that has started. If its root was pinned, an empty
// folder stays in that place, because runc starts each exec from there.
func Release(containerDir, root string) error {
	if err := unpinSources(containerDir); err != nil || root != rootPin(containerDir) {
		return err
	}
	return os.MkdirAll(root, 0o700)
}

// rootPin is the first, if the root has one.
func rootPin(containerDir string) string { return filepath.Join(pinDir(containerDir), "0") }

// Unpin removes the pins in a container's run folder, if there are any. It
// only unmounts and removes their mount points, so it cannot delete a file of the host.
func Unpin(containerDir string) error {
	pin := networkPin(containerDir)
	if err := Detach(pin); err != nil {
		return err
	}
	if err := unix.Unlink(pin); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("remove %s: %w", pin, err)
	}
	return unpinSources(containerDir)
}

func unpinSources(containerDir string) error {
	dir := pinDir(containerDir)
	// Unmounting a peer's submount would unmount the node's own too.
	switch err := unix.Mount("", dir, "", unix.MS_PRIVATE|unix.MS_REC, ""); {
	case errors.Is(err, unix.ENOENT):
		return nil
	case errors.Is(err, unix.EINVAL): // not mounted
	case err != nil:
		return fmt.Errorf("make %s private: %w", dir, err)
	default:
		if err := Detach(dir); err != nil {
			return err
		}
	}
	_ = unix.Rmdir(rootPin(containerDir))
	if err := unix.Rmdir(dir); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("remove %s: %w", dir, err)
	}
	return nil
}

// Detach unmounts all that is mounted on dir and below, and never waits for its users.
func Detach(dir string) error {
	for {
		err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("unmount %s: %w", dir, err)
		}
	}
}
