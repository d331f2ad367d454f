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

// rootFS looks up paths in a container's root directory. It is used when the programs have a name but no file, as after
// a failed open or exec.
type rootFS struct {
	dir *os.File
	// namespace is the mount namespace. Holding it keeps the container's mounts in place until its last events have
	// been read.
	namespace *os.File
}

func openRootFS(pid int) (*rootFS, error) {
	dir, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", pid), unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return &rootFS{dir: dir, namespace: namespace}, nil
}

// resolve follows the symlinks in a clean, absolute path, which need not exist. known is false if the path goes through
// a magic link in /proc, which only the process itself could follow.
func (r *rootFS) resolve(file, cwd string) (resolved string, known bool) {
	file = syscallarg.ResolveProcLinks(file, cwd)
	resolved, err := r.lookUp(file)
	if err == nil {
		return resolved, true
	}

	// The file does not exist or cannot be reached, but its directory may still resolve.
	known = !errors.Is(err, unix.ELOOP) && !strings.HasPrefix(file, "/proc/") && !strings.HasPrefix(file, "/dev/fd/")
	if dir, err := r.lookUp(path.Dir(file)); err == nil {
		file = path.Join(dir, path.Base(file))
	}
	return file, known
}

// lookUp returns the real path of an existing file. openat2(2) keeps the lookup inside the container's root.
func (r *rootFS) lookUp(file string) (string, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	fd, err := unix.Openat2(int(r.dir.Fd()), file, &how)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)

	// For a file in another mount namespace, the kernel gives the path from that namespace's root.
	return os.Readlink(fmt.Sprintf("/proc/self/fd/%d", fd))
}

func (r *rootFS) close() {
	if r != nil {
		_ = r.dir.Close()
		_ = r.namespace.Close()
	}
}
