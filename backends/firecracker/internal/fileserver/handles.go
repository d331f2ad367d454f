package fileserver

import (
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// handle is a regular file or a folder that the guest has open.
type handle struct {
	fd int
	// listing is held across a seek and the read after it.
	listing sync.Mutex
}

// passedFlags are the flags of an open that reach the node. Appending is asked for with each write.
const passedFlags = unix.O_ACCMODE | unix.O_TRUNC | unix.O_SYNC | unix.O_DSYNC

func (t *tree) handle(id uint64) *handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	if h := t.handles[id]; h != nil {
		return h
	}
	return &handle{fd: -1}
}

// reopen opens a node, if it is of the given kind. A FIFO or a device is the guest's own affair.
func (t *tree) reopen(n *node, kind uint32, flags int) (int, error) {
	if n.kind != kind {
		return -1, unix.EPERM
	}
	// O_NONBLOCK keeps another process's lease from holding the stream up.
	return unix.Open(t.path(n), flags|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
}

// use calls do with the guest's handle. A static tree gives out none, and opens the node for the one call.
func (t *tree) use(node, handleID uint64, kind uint32, do func(*handle) error) fuse.Status {
	if !t.static {
		return fuse.ToStatus(do(t.handle(handleID)))
	}
	fd, err := t.reopen(t.node(node), kind, unix.O_RDONLY)
	if err != nil {
		return fuse.ToStatus(err)
	}
	defer unix.Close(fd)
	return fuse.ToStatus(do(&handle{fd: fd}))
}

func (t *tree) open(n *node, kind uint32, flags int, out *fuse.OpenOut) fuse.Status {
	if t.static {
		return fuse.ENOSYS // the guest then opens files without asking, and keeps what it has read of them
	}
	if status := t.budget.take(); !status.Ok() {
		return status
	}
	fd, err := t.reopen(n, kind, flags)
	if err != nil {
		t.budget.close(-1)
		return fuse.ToStatus(err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastID++
	t.handles[t.lastID], out.Fh = &handle{fd: fd}, t.lastID
	return fuse.OK
}

func (t *tree) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return t.open(t.node(in.NodeId), unix.S_IFREG, int(in.Flags&passedFlags), out)
}

func (t *tree) OpenDir(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return t.open(t.node(in.NodeId), unix.S_IFDIR, unix.O_RDONLY, out)
}

// Create makes the file and then opens it, so that a symlink or a FIFO that has taken the name is never opened.
func (t *tree) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	// The handle's descriptor is set aside first, so that running out leaves no file behind.
	if status := t.budget.take(); !status.Ok() {
		return status
	}
	status := t.own(&in.InHeader, in.Mode, &out.EntryOut, t.add(in.NodeId, name, &out.EntryOut, func(dir int) error {
		return unix.Mknodat(dir, name, unix.S_IFREG|in.Mode&permissionBits, 0)
	}))
	t.budget.close(-1)
	if status == fuse.Status(unix.EEXIST) && in.Flags&unix.O_EXCL == 0 {
		// The node made it since the guest looked. On ESTALE the guest looks
		// again, and checks the permissions of the file that is there.
		return fuse.Status(unix.ESTALE)
	}
	if !status.Ok() {
		return status
	}
	return t.open(t.node(out.NodeId), unix.S_IFREG, int(in.Flags&passedFlags&^unix.O_TRUNC), &out.OpenOut)
}

func (t *tree) Tmpfile(_ <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	fd, err := unix.Openat(t.node(in.NodeId).fd, ".", unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC|int(in.Flags&unix.O_EXCL), in.Mode&permissionBits)
	if err != nil {
		return fuse.ToStatus(err)
	}
	defer unix.Close(fd)
	status := t.budget.take()
	if status.Ok() {
		status = t.own(&in.InHeader, in.Mode, &out.EntryOut, t.enter(unix.AT_FDCWD, t.path(&node{fd: fd}), 0, &out.EntryOut))
	}
	if !status.Ok() {
		return status
	}
	return t.open(t.node(out.NodeId), unix.S_IFREG, int(in.Flags&passedFlags), &out.OpenOut)
}

func (t *tree) Release(_ <-chan struct{}, in *fuse.ReleaseIn) { t.ReleaseDir(in) }

func (t *tree) ReleaseDir(in *fuse.ReleaseIn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if h := t.handles[in.Fh]; h != nil {
		delete(t.handles, in.Fh)
		t.budget.close(h.fd)
	}
}

// offset returns a position in a file. One that is too large turns negative, which the kernel refuses.
func offset(position uint64) int64 { return int64(position) } //nolint:gosec // As said.

func (t *tree) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	var size int
	status := t.use(in.NodeId, in.Fh, unix.S_IFREG, func(h *handle) (err error) {
		size, err = unix.Pread(h.fd, buf, offset(in.Offset))
		return err
	})
	return fuse.ReadResultData(buf[:max(size, 0)]), status
}

func (t *tree) Write(cancel <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return t.Writev(cancel, in, [][]byte{data})
}

func (t *tree) Writev(_ <-chan struct{}, in *fuse.WriteIn, data [][]byte) (uint32, fuse.Status) {
	flags := 0
	// The guest's idea of the end may be stale. A mapped page is written where it belongs.
	if in.Flags&unix.O_APPEND != 0 && in.WriteFlags&fuse.WRITE_CACHE == 0 {
		flags = unix.RWF_APPEND
	}
	size, err := unix.Pwritev2(t.handle(in.Fh).fd, data, offset(in.Offset), flags)
	return uint32(max(size, 0)), fuse.ToStatus(err) //nolint:gosec // It is at most a frame.
}

func (t *tree) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	return t.use(in.NodeId, in.Fh, unix.S_IFREG, func(h *handle) error {
		position, err := unix.Seek(h.fd, offset(in.Offset), int(in.Whence))
		out.Offset = uint64(max(position, 0))
		return err
	})
}

func (t *tree) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return fuse.ToStatus(unix.Fallocate(t.handle(in.Fh).fd, in.Mode, offset(in.Offset), offset(in.Length)))
}

func (t *tree) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	if t.static {
		return fuse.OK
	}
	return fuse.ToStatus(unix.Fsync(t.handle(in.Fh).fd))
}

func (t *tree) FsyncDir(cancel <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return t.Fsync(cancel, in)
}

func (t *tree) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return t.use(in.NodeId, in.Fh, unix.S_IFDIR, func(h *handle) error { return h.list(offset(in.Offset), out) })
}

func (h *handle) list(from int64, out *fuse.DirEntryList) error {
	h.listing.Lock()
	defer h.listing.Unlock()
	if _, err := unix.Seek(h.fd, from, unix.SEEK_SET); err != nil {
		return err
	}
	// Parse looks at a whole struct dirent, which a short last entry does not fill.
	const room, slack = 8192, 512
	buf := make([]byte, room+slack)
	size, err := unix.Getdents(h.fd, buf[:room])
	for at := 0; at < size; {
		var entry fuse.DirEntry
		if at += entry.Parse(buf[at:]); !out.AddDirEntry(entry) {
			break
		}
	}
	return err
}
