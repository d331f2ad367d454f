package seccompnotify

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// resolve follows the symlinks in a name that is relative to dir, inside the thread's root. missing is true if the path
// is known not to exist.
func (t *thread) resolve(dir, name string) (resolved string, missing bool, err error) {
	if !path.IsAbs(name) {
		// path.Join would remove ".." before the symlinks in front of it are resolved.
		name = dir + "/" + name
	}
	root := &rootFS{procDir: t.procDir}
	resolved, err = securejoin.SecureJoinVFS("/", name, root)
	return resolved, root.missing, err
}

// rootFS is the file system as a thread sees it. It implements securejoin.VFS, for one lookup.
type rootFS struct {
	// procDir is the thread's directory in the host's /proc.
	procDir string
	// enteredProc is set once the lookup has passed through /proc, whose magic links the shim may not follow as the
	// thread would.
	enteredProc bool
	// missing is set if a component does not exist, and enteredProc casts no doubt on that.
	missing bool
}

func (r *rootFS) Lstat(name string) (fs.FileInfo, error) {
	info, err := os.Lstat(r.hostPath(name))
	if errors.Is(err, fs.ErrNotExist) && !r.enteredProc {
		r.missing = true
	}
	return info, err
}

func (r *rootFS) Readlink(name string) (string, error) {
	return os.Readlink(r.hostPath(name))
}

// hostPath returns the path by which the shim reaches the same file, and updates enteredProc.
func (r *rootFS) hostPath(name string) string {
	name = path.Clean(name)
	if strings.HasPrefix(name, "/proc/") {
		r.enteredProc = true
	}

	// The container's /proc/self leads nowhere for a process outside its PID namespace.
	for _, self := range []string{"/proc/self/", "/proc/thread-self/"} {
		if rest, ok := strings.CutPrefix(name+"/", self); ok {
			return path.Join(r.procDir, rest)
		}
	}
	return r.procDir + "/root" + name
}
