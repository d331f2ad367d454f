package mounts

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

const (
	// maxViewWork bounds what a View does for an image that is full of deep paths and symlinks.
	maxViewWork = 2 << 20
	// stepCost is the work of one step, such as a lookup. The length of its path counts too.
	stepCost = 64
)

var errViewWork = errors.New("too many lookups")

// View reads the files that a container will have: those of its root, with its mounts on top. None of the mounts exists
// yet. Its methods take paths in the container, and follow symlinks as the container would.
type View struct {
	// layers has the last mount on each destination.
	layers map[string]layer
	count  int
	work   int
}

// layer is a mount in a View.
type layer struct {
	// order is 0 for the root.
	order int
	// source is nil for a new filesystem, such as a tmpfs.
	source *Source
}

// NewView returns the view of a root with no mounts. The caller keeps each source open while it uses the view.
func NewView(root *Source) *View {
	return &View{layers: map[string]layer{"/": {source: root}}}
}

// Mount lays source over destination, which must be clean and have no symlink in it. A nil source is an empty filesystem.
func (v *View) Mount(destination string, source *Source) {
	v.count++
	v.layers[destination] = layer{order: v.count, source: source}
}

// layerOf returns the mount that shows at a resolved path, and the path inside it.
func (v *View) layerOf(p string) (top layer, inner string) {
	top, inner = v.layers["/"], p
	for dir := p; dir != "/"; dir = path.Dir(dir) {
		// A later mount hides an earlier one, even one that is deeper.
		if l := v.layers[dir]; l.order > top.order {
			top, inner = l, cmp.Or(p[len(dir):], "/")
		}
	}
	return top, inner
}

// Resolve returns p with no symlink in it. Parts that do not exist are taken for directories.
func (v *View) Resolve(p string) (string, error) {
	if err := v.charge(len(p)); err != nil {
		return "", err
	}
	return securejoin.SecureJoinVFS("/", p, &viewWalk{view: v})
}

func (v *View) charge(length int) error {
	v.work += stepCost + length
	if v.work > maxViewWork {
		return errViewWork
	}
	return nil
}

// InRoot reports whether a resolved path is in the root filesystem, and not in a mount.
func (v *View) InRoot(p string) bool {
	l, _ := v.layerOf(p)
	return l.order == 0
}

// Locate returns the mount that shows at a resolved path, and the path inside it. Mounts are numbered from 0 in the order of
// the calls of Mount, and the root is -1.
func (v *View) Locate(p string) (mount int, inner string) {
	l, inner := v.layerOf(p)
	return l.order - 1, inner
}

// ReadFile returns the content of a regular file. It fails if that is larger than limit.
func (v *View) ReadFile(p string, limit int64) ([]byte, error) {
	file, size, err := v.open(p, unix.S_IFREG)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if size > limit {
		return nil, unix.EFBIG
	}
	// The files in procfs have no size, so one that never ends, such as kmsg, is not read at all.
	data := make([]byte, size)
	_, err = io.ReadFull(file, data)
	return data, err
}

// ReadDir returns the names of up to limit entries of a directory, in no order. Mount points that do not exist yet are
// not among them.
func (v *View) ReadDir(p string, limit int) ([]string, error) {
	dir, _, err := v.open(p, unix.S_IFDIR)
	if err != nil {
		return nil, err
	}
	defer dir.Close()

	names, err := dir.Readdirnames(limit)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return names, v.charge(len(names) * stepCost)
}

// open opens a file for reading if it has the given type, one of the S_IFMT values.
func (v *View) open(p string, fileType uint32) (file *os.File, size int64, err error) {
	resolved, err := v.Resolve(p)
	if err != nil {
		return nil, 0, err
	}
	l, inner := v.layerOf(resolved)
	if l.source == nil {
		return nil, 0, fs.ErrNotExist
	}
	return l.source.openForReading(inner, fileType)
}

// viewWalk is the state of one path's resolution in a View. It implements securejoin.VFS.
type viewWalk struct {
	fs.FileInfo // Of these methods, securejoin calls only Mode.

	view   *View
	mode   fs.FileMode
	target string
}

func (w *viewWalk) Mode() fs.FileMode { return w.mode }

func (w *viewWalk) Lstat(name string) (fs.FileInfo, error) {
	if err := w.view.charge(len(name)); err != nil {
		return nil, err
	}
	l, inner := w.view.layerOf(path.Clean(name))
	if l.source == nil {
		return nil, fs.ErrNotExist
	}
	entry, err := l.source.Entry(inner)
	w.mode, w.target = entry.Mode, entry.Target
	return w, err
}

// Readlink is called right after Lstat, for the same name.
func (w *viewWalk) Readlink(string) (string, error) {
	return w.target, w.view.charge(len(w.target))
}
