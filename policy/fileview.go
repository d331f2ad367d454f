package policy

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// These bound the work that deep paths and an image full of symlinks can cause. A lookup costs, here and
// in the kernel, as much as its path is long, so the lengths of the paths that are looked up count too.
const (
	maxLookups     = 100_000
	maxLookupBytes = 16 << 20
)

var (
	errMagicLink = errors.New("reaches a process's links in /proc")
	errSymlinks  = fmt.Errorf("more than %d symlinks", MaxSymlinks)
	errLookups   = fmt.Errorf("the spec's paths need more than %d lookups, or %d MiB of them",
		maxLookups, maxLookupBytes>>20)
)

// fileView simulates the mount namespace that a container would get: its rootfs with its mounts on top. None of the
// mounts exists yet.
type fileView struct {
	host   *Host
	mounts []specs.Mount
	// layers has the index of the last mount on each resolved destination.
	layers mountTree
	// opened has the mounts whose files the Host can show.
	opened map[int]bool
	// destinations has where each of the spec's mounts would land.
	destinations []resolution
	// lookups and lookupBytes are the work done so far.
	lookups, lookupBytes int
}

// mountTree is a trie of destinations, with a node for each part of a path.
type mountTree struct {
	mounted  bool
	mount    int
	children map[string]*mountTree
}

func (t *mountTree) add(destination string, mount int) {
	for name := range strings.FieldsFuncSeq(destination, func(r rune) bool { return r == '/' }) {
		if t.children == nil {
			t.children = map[string]*mountTree{}
		}
		if t.children[name] == nil {
			t.children[name] = &mountTree{}
		}
		t = t.children[name]
	}
	t.mounted = true
	t.mount = mount
}

// charge counts work against the bounds.
func (v *fileView) charge(lookups, bytes int) error {
	v.lookups += lookups
	v.lookupBytes += bytes
	if v.lookups > maxLookups || v.lookupBytes > maxLookupBytes {
		return errLookups
	}
	return nil
}

// resolution is where a path leads in a fileView.
type resolution struct {
	// path has no symlink in it. After an error it is as far as the walk got.
	path string
	err  error
	// parent is the mount that path lies in.
	parent int
	// escapedVolume is the destination of a volume, if a symlink in that volume led the path out of it.
	escapedVolume string
}

// isMagicLink reports whether the path goes through one of procfs's magic links, such as /proc/self/exe.
func (r resolution) isMagicLink() bool { return errors.Is(r.err, errMagicLink) }

// newFileView applies the mounts in order, since each can change where the next one's destination resolves to.
func newFileView(mounts []specs.Mount, binds []bind, host *Host) *fileView {
	v := &fileView{host: host, mounts: mounts, opened: make(map[int]bool, len(binds))}
	for _, b := range binds {
		v.opened[b.index] = true
	}
	for i, m := range mounts {
		dest := v.resolve(m.Destination)
		v.destinations = append(v.destinations, dest)
		if dest.err == nil {
			v.layers.add(dest.path, i)
		}
	}
	return v
}

// newRunningFileView is for a container whose mounts are in place, so that the Host's RootFS shows all its files.
// Only procfs and the symlinks in /dev are simulated.
func newRunningFileView(mounts []specs.Mount, host *Host) *fileView {
	v := &fileView{host: host, mounts: mounts, opened: map[int]bool{RootFS: true}}
	for i, m := range mounts {
		if mountsType(m, "proc") {
			v.layers.add(writtenDestination(m), i)
		}
	}
	return v
}

// layerOf returns the mount that shows at p, and p's path inside it.
func (v *fileView) layerOf(p string) (mount int, inner string) {
	mount, inner = RootFS, p
	rest := p
	for node := &v.layers; node != nil; {
		// A later mount hides an earlier one, even one that is deeper.
		if node.mounted && node.mount > mount {
			mount, inner = node.mount, cmp.Or(rest, "/")
		}
		if len(rest) <= 1 {
			break
		}
		name, _, _ := strings.Cut(rest[1:], "/")
		node, rest = node.children[name], rest[1+len(name):]
	}
	return mount, inner
}

// runtimeLinks are the symlinks that a runtime adds to /dev.
var runtimeLinks = map[string]string{
	"/dev/fd":     "/proc/self/fd",
	"/dev/stdin":  "/proc/self/fd/0",
	"/dev/stdout": "/proc/self/fd/1",
	"/dev/stderr": "/proc/self/fd/2",
}

// entry is lstat(2) in the view. It also returns the mount that p is in.
func (v *fileView) entry(p string) (Entry, int, error) {
	mount, inner := v.layerOf(p)
	switch {
	case runtimeLinks[p] != "":
		return Entry{Mode: fs.ModeSymlink, Target: runtimeLinks[p]}, mount, nil
	case mount != RootFS && mountsType(v.mounts[mount], "proc"):
		return procEntry(inner, mount)
	case !v.opened[mount]:
		return Entry{}, mount, fs.ErrNotExist
	}
	e, err := v.host.Entry(mount, inner)
	return e, mount, err
}

// procEntry simulates procfs. Its ordinary symlinks matter, because ".." after one leads to the target's parent.
func procEntry(inner string, mount int) (Entry, int, error) {
	switch inner {
	case "/thread-self":
		return Entry{Mode: fs.ModeSymlink, Target: "self/task/1"}, mount, nil
	case "/net", "/mounts":
		return Entry{Mode: fs.ModeSymlink, Target: "self" + inner}, mount, nil
	}
	process, rest, _ := strings.Cut(inner[1:], "/")
	if (process == "self" || strings.Trim(process, "0123456789") == "") &&
		slices.Contains([]string{"fd", "exe", "root", "cwd", "map_files"}, path.Base(rest)) {
		return Entry{}, mount, errMagicLink
	}
	return Entry{}, mount, fs.ErrNotExist
}

// resolve follows p as the kernel would for a process in the container.
// Parts that do not exist are taken for directories, which the runtime makes.
func (v *fileView) resolve(p string) resolution {
	if err := v.charge(0, len(p)); err != nil {
		return resolution{path: "/", err: err, parent: RootFS}
	}
	w := &walk{view: v}
	resolved, err := securejoin.SecureJoinVFS("/", p, w)
	if err != nil {
		resolved = cmp.Or(w.at, "/")
	}
	r := resolution{path: resolved, err: err}
	r.parent, _ = v.layerOf(resolved)
	for _, volume := range w.volumes {
		if dir := v.destinations[volume].path; !within(resolved, dir) {
			r.escapedVolume = dir
		}
	}
	return r
}

func (v *fileView) interpreter(p string) string {
	if mount, inner := v.layerOf(p); v.opened[mount] {
		return v.host.Interpreter(mount, inner)
	}
	return ""
}

// walk is the state of one path's resolution in a fileView. It implements securejoin.VFS.
type walk struct {
	view  *fileView
	at    string
	entry Entry
	mount int
	links int
	// volumes are the bind mounts whose symlinks were followed.
	volumes []int
}

func (w *walk) Lstat(name string) (_ fs.FileInfo, err error) {
	w.at = path.Clean(name)
	if err := w.view.charge(1, len(name)); err != nil {
		return nil, err
	}
	w.entry, w.mount, err = w.view.entry(w.at)
	return modeInfo{mode: w.entry.Mode}, err
}

// Readlink is called right after Lstat, for the same name.
func (w *walk) Readlink(string) (string, error) {
	w.links++
	if w.links > MaxSymlinks {
		return "", errSymlinks
	}
	if w.mount != RootFS && w.view.opened[w.mount] {
		w.volumes = append(w.volumes, w.mount)
	}
	// Parts such as . and .. cost time even where they lead to no lookup.
	return w.entry.Target, w.view.charge(0, len(w.entry.Target))
}

// modeInfo is an fs.FileInfo that implements only Mode, which is all that securejoin calls.
type modeInfo struct {
	fs.FileInfo
	mode fs.FileMode
}

func (m modeInfo) Mode() fs.FileMode { return m.mode }
