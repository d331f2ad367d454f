// Package mountns runs code in another mount namespace, and creates empty namespaces that only hold mounts.
//
// A detached mount tree can neither be mounted on nor receive mounts by propagation. A tree that must do either, and
// must not be in the host's namespace, is attached in a namespace of its own.
package mountns

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
)

const threadNamespace = "/proc/thread-self/ns/mnt"

// Namespace is an open mount namespace. One that has no process lasts until its last descriptor is closed.
type Namespace struct{ file *os.File }

// Of opens the mount namespace of a process.
func Of(pid int) (*Namespace, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return nil, err
	}
	return &Namespace{file: file}, nil
}

// New creates a namespace whose only mount is an empty tmpfs.
func New() (*Namespace, error) {
	ns := &Namespace{}
	err := onThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		var err error
		ns.file, err = os.Open(threadNamespace)
		if err != nil {
			return err
		}
		return dropAllMounts()
	})
	if err != nil {
		_ = ns.file.Close()
		return nil, fmt.Errorf("create a mount namespace: %w", err)
	}
	return ns, nil
}

// dropAllMounts replaces the copies of the host's mounts, which would keep its filesystems busy, with a tmpfs.
func dropAllMounts() error {
	if err := unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	// The new root needs a mount point, and any directory will do.
	if err := unix.Mount("bulkhead", "/proc", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=0700"); err != nil {
		return os.NewSyscallError("mount", err)
	}
	return PivotRoot("/proc")
}

// PivotRoot makes a mount the root of the calling thread's namespace, and detaches the old root.
func PivotRoot(root string) error {
	if err := unix.Chdir(root); err != nil {
		return os.NewSyscallError("chdir", err)
	}
	// pivot_root(".", ".") stacks the old root on top of the new one, so it needs no directory to move the old root to.
	// See NOTES in pivot_root(2).
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return os.NewSyscallError("umount", err)
	}
	return os.NewSyscallError("chdir", unix.Chdir("/"))
}

// Do calls f on a thread that is in the namespace. Goroutines that f starts are not in it. f must not call Do or New.
func (n *Namespace) Do(f func() error) error {
	return onThread(func() error {
		if err := unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("setns", err)
		}
		return f()
	})
}

// Hold attaches a tree at a new name in the root of a namespace that New has created.
func (n *Namespace) Hold(tree *opentree.Tree, name string) error {
	return n.Do(func() error { return tree.AttachNew("/" + name) })
}

// Close closes the descriptor.
func (n *Namespace) Close() error { return n.file.Close() }

// onThread calls f on the package's thread, and then returns that thread to the process's namespace.
func onThread(f func() error) error {
	done := make(chan error, 1)
	jobs() <- job{run: f, done: done}
	return <-done
}

type job struct {
	run  func() error
	done chan<- error
}

// jobs starts the thread on first use. setns(2) needs a thread with a root and working directory of its own, and Go can
// never use such a thread for anything else. The thread never exits, since that would send its parent-death signal to
// any child that it started while it was an ordinary thread.
var jobs = sync.OnceValue(func() chan<- job {
	queue := make(chan job)
	go serve(queue, make(chan struct{}))
	return queue
})

// serve runs the jobs. It closes locked once it has a thread to itself.
func serve(queue <-chan job, locked chan<- struct{}) {
	runtime.LockOSThread()
	close(locked)
	if unix.Gettid() == os.Getpid() {
		// /proc/self shows the main thread's namespace, so another thread takes over while this one is held.
		successor := make(chan struct{})
		go serve(queue, successor)
		<-successor
		runtime.UnlockOSThread()
		return
	}

	unshareErr := os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_FS))
	home, openErr := os.Open(threadNamespace)
	broken := errors.Join(unshareErr, openErr)
	for job := range queue {
		if broken != nil {
			job.done <- broken
			continue
		}
		err := job.run()
		broken = os.NewSyscallError("setns", unix.Setns(int(home.Fd()), unix.CLONE_NEWNS))
		job.done <- errors.Join(err, broken)
	}
}
