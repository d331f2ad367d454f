package readonly

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/mountns"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// tree is one Mount, cloned twice into the guard's namespace.
type tree struct {
	Mount
	// files is the source as the host has it. view has the covers on top, and is the master of the container's mount.
	files, view *opentree.Tree
	// readOnly is set if the whole view is read-only.
	readOnly bool
	// isSetuid is set if the source has the setuid bit.
	isSetuid bool
}

func newTree(ns *mountns.Namespace, m Mount, name string) (*tree, error) {
	var st unix.Stat_t
	err := unix.Fstat(m.Source, &st)
	if err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	t := &tree{Mount: m, isSetuid: st.Mode&unix.S_ISUID != 0}
	t.files, err = m.cloneInto(ns, "files"+name)
	if err != nil {
		return nil, err
	}
	t.view, err = m.cloneInto(ns, "view"+name)
	if err != nil {
		_ = t.files.Close()
		return nil, err
	}
	// The view has left the host's peer group by now, so this starts a new one.
	if err := ns.Do(func() error { return t.view.SetPropagation(unix.MS_SHARED) }); err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

// cloneInto attaches a clone of the source in ns, from which no mount propagates to the host.
func (m Mount) cloneInto(ns *mountns.Namespace, name string) (*opentree.Tree, error) {
	clone, err := opentree.CloneFD(m.Source, m.Recursive)
	if err != nil {
		return nil, err
	}
	propagation := uint64(unix.MS_PRIVATE)
	if m.Slave {
		propagation = unix.MS_SLAVE
	}
	err = clone.SetPropagation(propagation)
	if err == nil {
		err = ns.Hold(clone, name)
	}
	if err != nil {
		_ = clone.Close()
		return nil, err
	}
	return clone, nil
}

func (t *tree) close() {
	_ = t.files.Close()
	_ = t.view.Close()
}

// treePath is a path in a tree. It is clean and relative, and has no symlink before its last name.
type treePath struct {
	tree *tree
	path string
}

// String returns the path on the host.
func (p treePath) String() string { return path.Join(p.tree.Names[0], p.path) }

func (p treePath) isRoot() bool               { return p.path == "." }
func (p treePath) parent() treePath           { return treePath{p.tree, path.Dir(p.path)} }
func (p treePath) child(name string) treePath { return treePath{p.tree, path.Join(p.path, name)} }

// open opens the host's file, beneath any cover.
func (p treePath) open(flags int) (*os.File, error) { return p.openIn(p.tree.files, flags) }

// openInView opens the file as the container sees it, with O_PATH.
func (p treePath) openInView() (*os.File, error) { return p.openIn(p.tree.view, unix.O_PATH) }

func (p treePath) openIn(root *opentree.Tree, flags int) (*os.File, error) {
	rootFD := int(root.File().Fd())
	var fd int
	var err error
	if p.isRoot() && flags == unix.O_PATH {
		// The root may be a file, which has no "." to look up.
		fd, err = unix.FcntlInt(uintptr(rootFD), unix.F_DUPFD_CLOEXEC, 0)
	} else {
		fd, err = openNoSymlinks(rootFD, p.path, flags)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: p.String(), Err: err}
	}
	return os.NewFile(uintptr(fd), p.String()), nil
}

// openNoSymlinks opens a path that has no "..". With O_PATH, a symlink in its last name is opened itself.
func openNoSymlinks(dirFD int, name string, flags int) (int, error) {
	how := &unix.OpenHow{
		Flags:   uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC), //nolint:gosec // Flags are not negative.
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	}
	return mounts.Openat2(dirFD, name, how)
}

func isMissing(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) }

// isGone reports whether an error means that a path does not exist, or has changed since it was resolved.
func isGone(err error) bool {
	return isMissing(err) || errors.Is(err, unix.ELOOP)
}

// status is what statx(2) says about a file.
type status struct {
	id      fileID
	mountID uint64
	// mode has the type bits too.
	mode     uint32
	links    uint32
	uid, gid int
	changed  unix.StatxTimestamp
}

type fileID struct{ device, inode uint64 }

func (s status) is(fileType uint32) bool { return s.mode&unix.S_IFMT == fileType }

// statAt describes a name in a directory, or the file itself if name is empty. It follows no symlink.
func statAt(file *os.File, name string) (status, error) {
	var st unix.Statx_t
	const flags = unix.AT_EMPTY_PATH | unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT
	if err := unix.Statx(int(file.Fd()), name, flags, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &st); err != nil {
		return status{}, &fs.PathError{Op: "statx", Path: path.Join(file.Name(), name), Err: err}
	}
	return status{
		id:      fileID{device: unix.Mkdev(st.Dev_major, st.Dev_minor), inode: st.Ino},
		mountID: st.Mnt_id,
		mode:    uint32(st.Mode),
		links:   st.Nlink,
		uid:     int(st.Uid),
		gid:     int(st.Gid),
		changed: st.Ctime,
	}, nil
}

// node is a file that is open with O_PATH.
type node struct {
	treePath
	status
	file *os.File
}

func (p treePath) openNode() (*node, error) {
	file, err := p.open(unix.O_PATH)
	if err != nil {
		return nil, err
	}
	st, err := statAt(file, "")
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return &node{treePath: p, status: st, file: file}, nil
}

// stat describes the host's file, and follows no symlink.
func (p treePath) stat() (status, error) {
	n, err := p.openNode()
	if err != nil {
		return status{}, err
	}
	n.close()
	return n.status, nil
}

func (n *node) close() { _ = n.file.Close() }

func (n *node) readLink() (string, error) {
	target, err := mounts.Readlinkat(int(n.file.Fd()), "")
	if err != nil {
		return "", &fs.PathError{Op: "readlink", Path: n.String(), Err: err}
	}
	return target, nil
}

// budget is how many more directory entries may be read.
type budget struct{ left int }

func newBudget() *budget { return &budget{left: maxEntries} }

// eachEntry calls visit for each name in a directory. It does nothing if there is no directory at that path.
func (b *budget) eachEntry(dir treePath, visit func(opened *os.File, name string) error) error {
	opened, err := dir.open(unix.O_RDONLY | unix.O_DIRECTORY)
	if isGone(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer opened.Close()

	for {
		names, err := opened.Readdirnames(1024)
		if errors.Is(err, io.EOF) || isGone(err) {
			return nil
		}
		if err != nil {
			return err
		}
		b.left -= len(names)
		if b.left < 0 {
			return &LimitError{fmt.Sprintf("more than %d files in %s would have to be searched", maxEntries, dir.tree.Names[0])}
		}
		for _, name := range names {
			if err := visit(opened, name); err != nil {
				return err
			}
		}
	}
}

// LimitError says that a mounted directory is past a bound on the work to protect it.
type LimitError struct{ what string }

func (e *LimitError) Error() string { return e.what }

// relativeTo returns the clean absolute path p relative to dir, if it is dir or lies in it.
func relativeTo(dir, p string) (string, bool) {
	if p == dir {
		return ".", true
	}
	return strings.CutPrefix(p, strings.TrimSuffix(dir, "/")+"/")
}
