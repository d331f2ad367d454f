package bpfwatch

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
)

// root is a container's root directory. Where the kernel has no file to show, as for an attempt
// that failed, the name is looked up again here.
type root struct {
	dir *os.File
	// namespace keeps the container's mounts in place until its last events have been read.
	namespace *os.File
}

func openRoot(pid int) (*root, error) {
	dir, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", pid), unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return &root{dir: dir, namespace: namespace}, nil
}

// resolve returns where a clean, absolute path leads. It need not exist. found is false if it
// goes through a link in /proc that only the process itself could follow.
func (r *root) resolve(file, cwd string) (resolved string, found bool) {
	file = syscallarg.ThroughProc(file, cwd)
	resolved, err := r.lookUp(file)
	if err == nil {
		return resolved, true
	}
	found = !errors.Is(err, unix.ELOOP) && !strings.HasPrefix(file, "/proc/") && !strings.HasPrefix(file, "/dev/fd/")
	if dir, err := r.lookUp(path.Dir(file)); err == nil {
		file = path.Join(dir, path.Base(file))
	}
	return file, found
}

func (r *root) lookUp(file string) (string, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	fd, err := unix.Openat2(int(r.dir.Fd()), file, &how)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	// For a file of another mount namespace, the kernel gives the path from that namespace's root.
	return os.Readlink(fmt.Sprintf("/proc/self/fd/%d", fd))
}

func (r *root) close() {
	if r != nil {
		_ = r.dir.Close()
		_ = r.namespace.Close()
	}
}
