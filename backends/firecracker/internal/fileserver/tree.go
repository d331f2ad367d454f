package fileserver

import (
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// How long the guest may cache names and attributes.
const (
	liveTimeout   = time.Second
	staticTimeout = 24 * time.Hour
)

// budget bounds the descriptors, and with them the memory, that a guest can tie up.
type budget struct{ left atomic.Int64 }

// take returns ENFILE when there is none left. The agent then has the guest forget what it can.
func (b *budget) take() fuse.Status {
	if b.left.Add(-1) < 0 {
		b.left.Add(1)
		return fuse.Status(syscall.ENFILE)
	}
	return fuse.OK
}

func (b *budget) close(fd int) {
	_ = unix.Close(fd)
	b.left.Add(1)
}

// tree is one share. It holds an O_PATH descriptor for each file that the guest
// knows, so a file stays the same one through renames and after its last unlink.
type tree struct {
	fuse.RawFileSystem
	static bool
	fdDir  string
	budget *budget
	device uint64

	mu      sync.Mutex
	lastID  uint64
	nodes   map[uint64]*node
	byFile  map[fileID]uint64
	handles map[uint64]*handle
}

// fileID has the mount too, since one file can be in a read-only mount and a writable one.
type fileID struct{ mount, device, inode uint64 }

type node struct {
	fd      int
	file    fileID
	kind    uint32
	lookups uint64
}

func newTree(share Share, fdDir string, b *budget) (*tree, error) {
	st, err := stat(share.Root)
	if err != nil {
		return nil, err
	}
	root := &node{fd: share.Root, file: idOf(&st), kind: uint32(st.Mode) & unix.S_IFMT}
	return &tree{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), static: share.Static, fdDir: fdDir, budget: b, device: root.file.device,
		lastID: fuse.FUSE_ROOT_ID, nodes: map[uint64]*node{fuse.FUSE_ROOT_ID: root}, byFile: map[fileID]uint64{}, handles: map[uint64]*handle{},
	}, nil
}

func stat(fd int) (st unix.Statx_t, err error) {
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &st)
	return st, err
}

func idOf(st *unix.Statx_t) fileID {
	return fileID{st.Mnt_id, unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino}
}

// unknown stands for a number that the guest was never given. Every call on it fails with EBADF.
var unknown = &node{fd: -1}

func (t *tree) node(id uint64) *node {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.nodes[id]; n != nil {
		return n
	}
	return unknown
}

// path names the node for a call that takes no descriptor. Following this link
// lands on the node itself, even if that is a symlink.
func (t *tree) path(n *node) string { return t.fdDir + strconv.Itoa(n.fd) }

// child returns the descriptor of the folder that name is in, if name is one plain part of a path.
func (t *tree) child(folder uint64, name string) (int, fuse.Status) {
	if name == "" || name == "." || name == ".." || strings.Contains(name, "/") {
		return -1, fuse.EINVAL
	}
	return t.node(folder).fd, fuse.OK
}

func (t *tree) timeout() time.Duration {
	if t.static {
		return staticTimeout
	}
	return liveTimeout
}

//nolint:gosec // FUSE's fields are narrower or unsigned, and carry the same bits.
func (t *tree) attr(st *unix.Statx_t) fuse.Attr {
	inode := st.Ino
	if device := unix.Mkdev(st.Dev_major, st.Dev_minor); device != t.device {
		// The guest sees one filesystem, where two files must not share a number.
		inode ^= device << 40
	}
	return fuse.Attr{
		Ino: inode, Size: st.Size, Blocks: st.Blocks, Blksize: st.Blksize, Mode: uint32(st.Mode), Nlink: st.Nlink,
		Owner: fuse.Owner{Uid: st.Uid, Gid: st.Gid}, Rdev: uint32(unix.Mkdev(st.Rdev_major, st.Rdev_minor)),
		Atime: uint64(st.Atime.Sec), Atimensec: st.Atime.Nsec, Mtime: uint64(st.Mtime.Sec), Mtimensec: st.Mtime.Nsec,
		Ctime: uint64(st.Ctime.Sec), Ctimensec: st.Ctime.Nsec,
	}
}

// enter opens a file as O_PATH and gives the guest a reference to it. The caller has taken from the budget for it.
func (t *tree) enter(dir int, name string, flags int, out *fuse.EntryOut) fuse.Status {
	fd, err := unix.Openat(dir, name, flags|unix.O_PATH|unix.O_CLOEXEC, 0)
	var st unix.Statx_t
	if err == nil {
		st, err = stat(fd)
	}
	if err != nil {
		t.budget.close(fd)
		return fuse.ToStatus(err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	id, known := t.byFile[idOf(&st)]
	if known {
		t.budget.close(fd)
	} else {
		t.lastID++
		id = t.lastID
		t.nodes[id], t.byFile[idOf(&st)] = &node{fd: fd, file: idOf(&st), kind: uint32(st.Mode) & unix.S_IFMT}, id
	}
	t.nodes[id].lookups++
	*out = fuse.EntryOut{NodeId: id, Attr: t.attr(&st)}
	out.SetEntryTimeout(t.timeout())
	out.SetAttrTimeout(t.timeout())
	return fuse.OK
}

// add does something to a name, and then looks it up. Nothing is done unless the guest can be given the result.
func (t *tree) add(folder uint64, name string, out *fuse.EntryOut, do func(dir int) error) fuse.Status {
	dir, status := t.child(folder, name)
	if status.Ok() {
		status = t.budget.take()
	}
	if !status.Ok() {
		return status
	}
	if err := do(dir); err != nil {
		t.budget.close(-1)
		return fuse.ToStatus(err)
	}
	return t.enter(dir, name, unix.O_NOFOLLOW, out)
}

func (t *tree) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	status := t.add(in.NodeId, name, out, func(int) error { return nil })
	if status == fuse.ENOENT && t.static {
		// An entry with no node is a miss that the guest may cache.
		out.SetEntryTimeout(staticTimeout)
		return fuse.OK
	}
	return status
}

func (t *tree) Forget(id, lookups uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.nodes[id]
	if n == nil || id == fuse.FUSE_ROOT_ID {
		return
	}
	if n.lookups -= min(lookups, n.lookups); n.lookups == 0 {
		delete(t.nodes, id)
		delete(t.byFile, n.file)
		t.budget.close(n.fd)
	}
}
