// Package mounts holds every operation on a path that a workload could race:
// opening a bind's source, looking inside it, and pinning it for the backend.
// It finds out where files are, and leaves judging them to the policy.
package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Resolver is the node's mounts and symlinks, as they are during one admission.
// Its zero value is ready, and it is not safe for concurrent use.
type Resolver struct {
	table *table
	links map[string]link
	// located and layers keep answers, so that the same question never gets another.
	located map[string]policy.Location
	layers  map[string]layerList
	// pathBytes and described are the work done so far.
	pathBytes, described int
	err                  error
}

// These bound the work that one request can cause. A lookup costs as much as its path is long.
const (
	maxPathBytes = 16 << 20
	maxDescribed = 100_000
)

// charge counts work, and fails for good once there has been too much.
func (n *Resolver) charge(pathBytes, described int) error {
	n.pathBytes += pathBytes
	n.described += described
	if n.err == nil && n.pathBytes > maxPathBytes {
		n.err = fmt.Errorf("the host's paths need more than %d MiB of lookups; use fewer or shorter paths", maxPathBytes>>20)
	}
	if n.err == nil && n.described > maxDescribed {
		n.err = fmt.Errorf("the sources hold more than %d mounts and layers in all; mount fewer or narrower paths", maxDescribed)
	}
	return n.err
}

// Err returns what kept Locate from giving true answers, if anything did.
func (n *Resolver) Err() error { return n.err }

type table struct {
	byID     map[int]*mountinfo.Info
	byDevice map[[2]int][]*mountinfo.Info
	// on has the mount that covers each mount point, by the mount that the point is in.
	on       map[mountPoint]*mountinfo.Info
	children map[int][]*mountinfo.Info
	root     *mountinfo.Info
	// lengths has the length of each mount point, which spares looking up most parts of a deep path.
	lengths map[int]bool
}

type mountPoint struct {
	parent int
	path   string
}

func (n *Resolver) mounts() (*table, error) {
	if n.table != nil || n.err != nil {
		return n.table, n.err
	}
	n.table, n.err = readTable()
	return n.table, n.err
}

func readTable() (*table, error) {
	list, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("read the node's mounts: %w", err)
	}
	t := &table{
		byID:     make(map[int]*mountinfo.Info, len(list)),
		byDevice: make(map[[2]int][]*mountinfo.Info, len(list)),
		on:       make(map[mountPoint]*mountinfo.Info, len(list)),
		children: map[int][]*mountinfo.Info{},
		lengths:  map[int]bool{},
	}
	for _, m := range list {
		// A file that was bound and then replaced is still the file that it was.
		m.Root = strings.TrimSuffix(m.Root, "//deleted")
		t.byID[m.ID] = m
		t.lengths[len(m.Mountpoint)] = true
		device := [2]int{m.Major, m.Minor}
		t.byDevice[device] = append(t.byDevice[device], m)
		if m.Parent != m.ID {
			t.on[mountPoint{m.Parent, m.Mountpoint}] = m
			t.children[m.Parent] = append(t.children[m.Parent], m)
		}
	}
	// A process stays in its root when something is mounted on top of that.
	var root unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, "/", 0, unix.STATX_MNT_ID, &root); err != nil {
		return nil, fmt.Errorf("statx /: %w", err)
	}
	if t.root = t.byID[int(root.Mnt_id)]; t.root == nil { //nolint:gosec // A mount ID is an int.
		return nil, errors.New("the root is not in the mount table; bulkhead needs Linux 5.8 or later, and cannot run in a chroot")
	}
	return t, nil
}

// mountOf returns the mount that a path with no symlinks lies in.
func (t *table) mountOf(p string) *mountinfo.Info {
	m := t.root
	for end := 2; end <= len(p); end++ {
		if end < len(p) && p[end] != '/' || !t.lengths[end] {
			continue
		}
		for next := t.on[mountPoint{m.ID, p[:end]}]; next != nil; next = t.on[mountPoint{m.ID, p[:end]}] {
			m = next
		}
	}
	return m
}

func (t *table) locate(m *mountinfo.Info, p string) policy.Location {
	rest, _ := cutDir(p, m.Mountpoint)
	l := policy.Location{Path: p, Device: fmt.Sprintf("%d:%d", m.Major, m.Minor), Inner: path.Join(m.Root, rest), FSType: m.FSType}
	// The table lists mounts in the order in which they were made.
	var widest *mountinfo.Info
	for _, other := range t.byDevice[[2]int{m.Major, m.Minor}] {
		if rest, ok := cutDir(l.Inner, other.Root); ok && (widest == nil || len(other.Root) < len(widest.Root)) {
			widest, l.Origin = other, path.Join(other.Mountpoint, rest)
			if other.Root == "/" {
				break
			}
		}
	}
	return l
}

// below returns the mounts that a recursive bind of p, which lies in m, would bring along.
func (t *table) below(m *mountinfo.Info, p string) (found []policy.Location) {
	for _, child := range t.children[m.ID] {
		if _, ok := cutDir(child.Mountpoint, p); ok {
			found = append(append(found, t.locate(child, child.Mountpoint)), t.below(child, p)...)
		}
	}
	return found
}

// cutDir returns the rest of p, if it is dir or lies under it.
func cutDir(p, dir string) (rest string, ok bool) {
	rest, ok = strings.CutPrefix(p, strings.TrimSuffix(dir, "/"))
	return rest, ok && (rest == "" || rest[0] == '/')
}

// Locate resolves a path of the node, which need not exist.
func (n *Resolver) Locate(p string) policy.Location {
	if l, ok := n.located[p]; ok {
		return l
	}
	t, err := n.mounts()
	if err != nil || n.charge(len(p), 0) != nil {
		return policy.Location{Path: p, Inner: p, Origin: p}
	}
	resolved, err := securejoin.SecureJoinVFS("/", p, hostFS{n})
	if err != nil {
		resolved = path.Clean(p) // a loop of symlinks leads to no file
	}
	if n.located == nil {
		n.located = map[string]policy.Location{}
	}
	n.located[p] = t.locate(t.mountOf(resolved), resolved)
	return n.located[p]
}

// File describes the file at a resolved path, and follows no symlink at its end.
func File(resolved string) (policy.File, error) {
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, resolved, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_TYPE|unix.STATX_NLINK, &st); err != nil {
		return policy.File{}, err
	}
	return policy.File{Type: fileType(uint32(st.Mode)), Links: st.Nlink, Major: int64(st.Rdev_major), Minor: int64(st.Rdev_minor)}, nil
}

// link is what readlink said of a path. One call tells a symlink, another file and none apart.
type link struct {
	target string
	err    error
}

// remoteFilesystems are not looked into: a dead server must not hold up every container.
var remoteFilesystems = []string{"autofs", "nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "fuse"}

func (n *Resolver) readlink(p string) link {
	if l, ok := n.links[p]; ok {
		return l
	}
	l := link{err: unix.EINVAL}
	kind, _, _ := strings.Cut(n.table.mountOf(p).FSType, ".")
	if errors.Is(n.links[path.Dir(p)].err, unix.ENOENT) {
		l.err = unix.ENOENT
	} else if !slices.Contains(remoteFilesystems, kind) {
		l.target, l.err = readlinkat(unix.AT_FDCWD, p)
	}
	if n.links == nil {
		n.links = map[string]link{}
	}
	n.links[p] = l
	return l
}

func readlinkat(dir int, p string) (string, error) {
	var buf [unix.PathMax]byte
	size, err := unix.Readlinkat(dir, p, buf[:])
	if err != nil {
		return "", err
	}
	return string(buf[:size]), nil
}

// hostFS shows securejoin the node's symlinks. The protected paths have most of their parts in common.
type hostFS struct{ node *Resolver }

type symlinkInfo struct{ fs.FileInfo }

func (symlinkInfo) Mode() fs.FileMode { return fs.ModeSymlink }

func (h hostFS) Lstat(name string) (fs.FileInfo, error) {
	if err := h.node.charge(len(name), 0); err != nil {
		return nil, err
	}
	if h.node.readlink(path.Clean(name)).err != nil {
		return nil, fs.ErrNotExist // securejoin passes over any other kind of file alike
	}
	return symlinkInfo{}, nil
}

func (h hostFS) Readlink(name string) (string, error) {
	l := h.node.readlink(path.Clean(name))
	return l.target, errors.Join(l.err, h.node.charge(len(l.target), 0))
}
