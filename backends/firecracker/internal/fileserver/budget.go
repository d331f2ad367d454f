package fileserver

import (
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// fdBudget limits the descriptors, and with them the host's memory, that a guest can make the server hold.
type fdBudget struct{ left atomic.Int64 }

func newFDBudget(size int) *fdBudget {
	b := &fdBudget{}
	b.left.Store(int64(size))
	return b
}

// reserve takes one descriptor from the budget, or returns ENFILE. On ENFILE the agent drops the guest's dentry and
// inode caches, which frees descriptors, and sends the request again.
func (b *fdBudget) reserve() fuse.Status {
	left := b.left.Add(-1)
	if left < 0 {
		b.release()
		return fuse.Status(syscall.ENFILE)
	}
	return fuse.OK
}

// release returns a reservation that holds no descriptor.
func (b *fdBudget) release() {
	b.left.Add(1)
}

// close closes a descriptor and returns its reservation.
func (b *fdBudget) close(fd int) {
	_ = unix.Close(fd)
	b.release()
}
