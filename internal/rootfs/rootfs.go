// Package rootfs mounts a container's files for a helper that jails itself, in place of an OCI runtime.
//
// Every mount is nosuid, nodev and noexec: the files are data for an engine, and never a program of their own.
package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs/rootspec"
)

// ContainerDir is the container's root, inside the tmpfs that Mount puts on the scratch directory.
const ContainerDir = "/container"

// dataOnly are the flags of every tmpfs. cloneMount sets the same on bind mounts.
const dataOnly = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// Mount mounts a tmpfs on files.Scratch, and the container's files on ContainerDir inside it. It creates the directory cwd.
// It returns the container's file at the path program, opened for reading, or nil if that path is empty.
//
// The caller must be the init of new mount and PID namespaces. After an error its root is undefined, and it must exit.
func Mount(files rootspec.Files, cwd, program string) (opened *os.File, err error) {
	unix.Umask(0)

	// The sources are cloned first. A private mount has no master to pass on to its clone, the tmpfs hides the sources
	// that are in the bundle, and the chroot hides the rest.
	sources, err := cloneSources(files.Mounts)
	if err != nil {
		return nil, err
	}
	if err := jail.MakeMountsPrivate(); err != nil {
		return nil, err
	}
	if err := mountRoot(files); err != nil {
		return nil, err
	}
	hostRoot, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(hostRoot)

	// Inside the chroot no symlink in the image can lead to the host, and there is no /proc whose magic links could.
	if err := Chroot(files.Scratch + ContainerDir); err != nil {
		return nil, err
	}
	if err := mountAll(files, sources, cwd); err != nil {
		return nil, err
	}
	if program != "" {
		opened, err = openProgram(program)
		if err != nil {
			return nil, err
		}
	}

	// Go back to the host's root.
	if err := unix.Fchdir(hostRoot); err != nil {
		return nil, err
	}
	return opened, Chroot(".")
}

// maxProgramSize bounds a file that may be read into memory.
const maxProgramSize = 512 << 20

func openProgram(path string) (*os.File, error) {
	// O_NONBLOCK keeps a FIFO at this path from blocking the open.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		// Clients match on this wording, which is runc's, to choose their exit codes.
		return nil, fmt.Errorf("exec: %q: %w", path, errors.Unwrap(err))
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxProgramSize {
		_ = file.Close()
		return nil, fmt.Errorf("%s is not a file of at most %d MiB", path, maxProgramSize>>20)
	}
	return file, nil
}

// ReadProgram returns the content of a file that Mount has opened.
func ReadProgram(file *os.File) ([]byte, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	// The file may have grown since it was opened.
	content := make([]byte, min(info.Size(), maxProgramSize))
	_, err = file.ReadAt(content, 0)
	return content, err
}

// MountScratch mounts the tmpfs in which a helper puts its jail together.
func MountScratch(dir string) error {
	return unix.Mount("tmpfs", dir, "tmpfs", dataOnly, "mode=755,size=1g")
}

// BindReadOnly creates target, and mounts source on it.
func BindReadOnly(source, target string) error {
	tree, err := cloneMount(source, false, true)
	if err != nil {
		return err
	}
	defer tree.Close()
	return tree.AttachNew(target)
}

// mountRoot mounts the jail's tmpfs, and the container's root inside it.
func mountRoot(files rootspec.Files) error {
	root, err := cloneMount(files.Root.Path, true, false)
	if err != nil {
		return err
	}
	if err := MountScratch(files.Scratch); err != nil {
		return err
	}
	if err := os.Mkdir(files.Scratch+ContainerDir, 0o755); err != nil {
		return err
	}
	return attach(root, files.Scratch+ContainerDir)
}

// Chroot changes the root, and moves the working directory into it.
func Chroot(dir string) error {
	if err := unix.Chroot(dir); err != nil {
		return err
	}
	return unix.Chdir("/")
}

// cloneMount returns a detached clone of the mount at path that is nosuid, nodev and noexec.
func cloneMount(path string, recursive, readOnly bool) (*opentree.Tree, error) {
	tree, err := opentree.Clone(path, recursive)
	if err != nil {
		return nil, err
	}
	if err := tree.Restrict(opentree.Restrictions{ReadOnly: readOnly}); err != nil {
		_ = tree.Close()
		return nil, err
	}
	return tree, nil
}

// cloneSources returns a clone of each mount's source, at the mount's index. The element for a tmpfs is nil.
func cloneSources(mounts []rootspec.Mount) ([]*opentree.Tree, error) {
	sources := make([]*opentree.Tree, len(mounts))
	for i, m := range mounts {
		if m.Source == "" {
			continue
		}
		source, err := cloneMount(m.Source, m.Recursive, m.ReadOnly)
		if err != nil {
			return nil, err
		}
		sources[i] = source

		propagation := uint64(unix.MS_PRIVATE)
		if m.Slave {
			propagation = unix.MS_SLAVE
		}
		if err := source.SetPropagation(propagation); err != nil {
			return nil, err
		}
	}
	return sources, nil
}

// attach mounts tree on target, following symlinks, and closes tree.
func attach(tree *opentree.Tree, target string) error {
	defer tree.Close()
	return tree.AttachFollow(target)
}

// mountAll applies the spec's mounts, read-only paths and masked paths. The container's root must be the root.
func mountAll(files rootspec.Files, sources []*opentree.Tree, cwd string) error {
	for i, m := range files.Mounts {
		if err := mountOne(m, sources[i]); err != nil {
			return fmt.Errorf("mount %s: %w", m.Destination, err)
		}
	}
	if err := os.MkdirAll(cwd, 0o755); err != nil {
		return err
	}
	for _, path := range files.ReadonlyPaths {
		err := makeReadOnly(path)
		if err != nil && !isMissing(err) {
			return fmt.Errorf("make %s read-only: %w", path, err)
		}
	}
	for _, path := range files.MaskedPaths {
		err := mask(path)
		if err != nil && !isMissing(err) {
			return fmt.Errorf("mask %s: %w", path, err)
		}
	}
	if files.Root.Readonly {
		return unix.MountSetattr(unix.AT_FDCWD, "/", 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
	return nil
}

func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR)
}

// mountOne mounts source on m's destination, or a tmpfs if source is nil.
func mountOne(m rootspec.Mount, source *opentree.Tree) error {
	// Unlike the kernel, SecureJoin resolves a dangling symlink, so that its target can be created.
	target, err := securejoin.SecureJoin("/", m.Destination)
	if err != nil {
		return err
	}
	if source == nil {
		return mountTmpfs(m, target)
	}

	info, err := source.File().Stat()
	if err != nil {
		return err
	}
	if err := makeMountPoint(target, info.IsDir()); err != nil {
		return err
	}
	return attach(source, target)
}

func mountTmpfs(m rootspec.Mount, target string) error {
	if err := makeMountPoint(target, true); err != nil {
		return err
	}
	flags := uintptr(dataOnly)
	if m.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	return unix.Mount("tmpfs", target, "tmpfs", flags, strings.Join(m.Options, ","))
}

// makeMountPoint creates a directory or an empty file at path, with its parents, unless something is there already.
func makeMountPoint(path string, isDir bool) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if isDir {
		return os.MkdirAll(path, 0o755)
	}
	if err := makeMountPoint(filepath.Dir(path), true); err != nil {
		return err
	}
	return unix.Mknod(path, unix.S_IFREG|0o644, 0)
}

// makeReadOnly covers path with a read-only clone of itself.
func makeReadOnly(path string) error {
	tree, err := cloneMount(path, true, true)
	if err != nil {
		return err
	}
	return attach(tree, path)
}

// mask covers path with an empty, read-only directory or file.
func mask(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.IsDir() {
		return unix.Mount("tmpfs", path, "tmpfs", dataOnly|unix.MS_RDONLY, "")
	}

	dir := filepath.Dir(path)
	if dir == "/" {
		// Path lookup starts below a mount that is on top of the process's root, so that one would not be seen.
		dir = "/dev"
		if err := makeMountPoint(dir, true); err != nil {
			return err
		}
	}
	empty, err := cloneEmptyFile(dir)
	if err != nil {
		return err
	}
	return attach(empty, path)
}

// cloneEmptyFile returns a read-only mount of an empty file, since the container has no /dev/null to mask a file with.
// It makes the file on a tmpfs, which covers dir only until it returns.
func cloneEmptyFile(dir string) (*opentree.Tree, error) {
	if err := unix.Mount("tmpfs", dir, "tmpfs", dataOnly, ""); err != nil {
		return nil, err
	}
	path := dir + "/empty"
	if err := unix.Mknod(path, unix.S_IFREG|0o444, 0); err != nil {
		return nil, err
	}
	empty, err := cloneMount(path, false, true)
	if err != nil {
		return nil, err
	}
	if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
		_ = empty.Close()
		return nil, err
	}
	return empty, nil
}
