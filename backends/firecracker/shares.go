package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// fileStreams is how many of a container's file requests can be under way at once.
const fileStreams = 3

// shares are the trees that one container's file server gets.
type shares struct{ trees []*os.File }

// add clones the mounts at path, so that the tree has no parent to climb to,
// and sets on the clone what the guest must not be able to undo.
func (s *shares) add(path string, readOnly bool) (wire.Share, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return wire.Share{}, fmt.Errorf("open_tree %s: %w", path, err)
	}
	tree := os.NewFile(uintptr(fd), path)
	s.trees = append(s.trees, tree)
	attrs := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if readOnly {
		attrs.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attrs); err != nil {
		return wire.Share{}, fmt.Errorf("mount_setattr, which needs Linux 5.12: %w", err)
	}
	info, err := tree.Stat()
	if err != nil {
		return wire.Share{}, err
	}
	return wire.Share{Index: uint32(len(s.trees) - 1), File: !info.IsDir()}, nil //nolint:gosec // A spec has few mounts.
}

// guestDevices are the devices that may be bound, which the guest has too.
var guestDevices = map[uint64]string{
	unix.Mkdev(1, 3): "/dev/null", unix.Mkdev(1, 5): "/dev/zero", unix.Mkdev(1, 8): "/dev/random", unix.Mkdev(1, 9): "/dev/urandom",
}

// collect fills in the shares that the guest is to mount.
func (c *container) collect(s *shares, run *wire.Container) (err error) {
	d := c.req.Decision
	root := d.Spec.Root.Path
	if !filepath.IsAbs(root) {
		root = filepath.Join(c.req.Bundle, root)
	}
	if run.Image, err = s.add(root, true); err != nil {
		return err
	}
	if !d.Ephemeral && !d.Spec.Root.Readonly {
		snapshot, err := s.add(root, false)
		if err != nil {
			return err
		}
		run.Snapshot = &snapshot
	}
	run.Binds = map[int]wire.Share{}
	for i := range run.Spec.Mounts {
		m := &run.Spec.Mounts[i]
		// The guest has no security module to take a label.
		m.Options = slices.DeleteFunc(slices.Clone(m.Options), func(o string) bool { return strings.HasPrefix(o, "context=") })
		if !policy.IsBind(*m) {
			continue
		}
		var st unix.Stat_t
		switch err := unix.Stat(m.Source, &st); {
		case err != nil:
			return err
		case st.Mode&unix.S_IFMT == unix.S_IFCHR && guestDevices[st.Rdev] != "":
			m.Source = guestDevices[st.Rdev]
		case m.Destination == "/dev/shm" && d.Spec.Annotations["io.kubernetes.cri.sandbox-id"] != "":
			// Memory that containers share must be the guest's own.
			m.Source = wire.PodShm
		default:
			if run.Binds[i], err = s.add(m.Source, policy.ReadOnly(*m)); err != nil {
				return err
			}
		}
	}
	return nil
}

// serveFiles starts the container's file server, which ends when the guest closes its streams,
// or the shim its control socket.
func (c *container) serveFiles(ctx context.Context, run *wire.Container) error {
	var s shares
	var streams []*os.File
	defer func() {
		for _, f := range slices.Concat(s.trees, streams) {
			_ = f.Close()
		}
	}()
	if err := c.collect(&s, run); err != nil {
		return err
	}
	m := c.machine
	for range fileStreams {
		key, conn, err := m.stream(ctx)
		if err != nil {
			return err
		}
		stream, err := conn.File()
		if err = errors.Join(err, conn.Close()); err != nil {
			return err
		}
		run.Files, streams = append(run.Files, key), append(streams, stream)
	}
	cmd := exec.Command(m.install.fileServer, fmt.Sprint("-streams=", len(streams)), fmt.Sprint("-shares=", len(s.trees)))
	if run.Snapshot != nil {
		// The guest could otherwise write more to the host's disk than its own can hold.
		cmd.Args = append(cmd.Args, fmt.Sprint("-snapshot=", run.Snapshot.Index), fmt.Sprint("-quota=", m.disk))
	}
	control, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	c.fileControl = os.NewFile(uintptr(control[0]), "file server")
	serverControl := os.NewFile(uintptr(control[1]), "shim")
	defer serverControl.Close()
	cmd.Args = append(cmd.Args, "-control")
	cmd.ExtraFiles = slices.Concat(streams, s.trees, []*os.File{serverControl})
	server, err := m.launch(cmd, syscall.CLONE_NEWNS|syscall.CLONE_NEWPID|syscall.CLONE_NEWNET|syscall.CLONE_NEWIPC)
	if err != nil {
		return fmt.Errorf("start the file server: %w", err)
	}
	c.files = server
	go func() {
		// A container cannot go on without its files, and a guest may hang on them.
		if server.Wait().Status != 0 {
			m.kill()
		}
	}()
	return m.cgroup.AddPid("", server.Pid())
}
