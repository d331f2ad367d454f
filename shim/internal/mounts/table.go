package mounts

import (
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// mountTable is an index of /proc/self/mountinfo.
type mountTable struct {
	root *mountinfo.Info
	byID map[int]*mountinfo.Info
	// byDevice lists the mounts of each filesystem, oldest first.
	byDevice     map[deviceNumber][]*mountinfo.Info
	byMountPoint map[mountPoint]*mountinfo.Info
	// children lists the mounts that are directly below each mount, by its ID.
	children map[int][]*mountinfo.Info
	// pathLengths holds the length of every mount point's path. It saves looking up most prefixes of a deep path.
	pathLengths map[int]bool
}

type deviceNumber struct{ major, minor int }

// mountPoint is a path in one particular mount. The path alone is ambiguous when mounts are stacked.
type mountPoint struct {
	parentID int
	path     string
}

func readMountTable() (*mountTable, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("read the host's mounts: %w", err)
	}

	t := &mountTable{
		byID:         make(map[int]*mountinfo.Info, len(mounts)),
		byDevice:     make(map[deviceNumber][]*mountinfo.Info, len(mounts)),
		byMountPoint: make(map[mountPoint]*mountinfo.Info, len(mounts)),
		children:     map[int][]*mountinfo.Info{},
		pathLengths:  map[int]bool{},
	}
	for _, m := range mounts {
		t.add(m)
	}

	// The root is not always the top mount on "/": a process keeps its root when something is mounted over it.
	var root unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, "/", 0, unix.STATX_MNT_ID, &root); err != nil {
		return nil, fmt.Errorf("statx /: %w", err)
	}
	t.root = t.byID[int(root.Mnt_id)] //nolint:gosec // A mount ID is an int.
	if t.root == nil {
		return nil, errors.New("the root is not in the mount table; " +
			"bulkhead needs Linux 5.8 or later, and cannot run in a chroot")
	}
	return t, nil
}

func (t *mountTable) add(m *mountinfo.Info) {
	// The kernel adds this suffix when the source of a bind mount has been unlinked or replaced. The mount still
	// exposes that file, so it is judged by its old name.
	m.Root = strings.TrimSuffix(m.Root, "//deleted")

	t.byID[m.ID] = m
	t.pathLengths[len(m.Mountpoint)] = true
	device := deviceNumber{m.Major, m.Minor}
	t.byDevice[device] = append(t.byDevice[device], m)

	// The root of a mount namespace is its own parent.
	if m.Parent != m.ID {
		t.byMountPoint[mountPoint{m.Parent, m.Mountpoint}] = m
		t.children[m.Parent] = append(t.children[m.Parent], m)
	}
}

// mountOf returns the mount that contains p, which must be clean, absolute and free of symlinks. Like the kernel's path
// walk, it crosses the mounts on each prefix of p in turn.
func (t *mountTable) mountOf(p string) *mountinfo.Info {
	m := t.root
	for end := len("/x"); end <= len(p); end++ {
		endsComponent := end == len(p) || p[end] == '/'
		if endsComponent && t.pathLengths[end] {
			m = t.topMountAt(m, p[:end])
		}
	}
	return m
}

// topMountAt returns the last of the mounts that are stacked on a path in m, or m itself if there is none.
func (t *mountTable) topMountAt(m *mountinfo.Info, p string) *mountinfo.Info {
	for {
		above := t.byMountPoint[mountPoint{m.ID, p}]
		if above == nil {
			return m
		}
		m = above
	}
}

// locate returns the location of p, which is in the mount m.
func (t *mountTable) locate(m *mountinfo.Info, p string) policy.Location {
	rest, _ := cutDir(p, m.Mountpoint)
	inner := path.Join(m.Root, rest)
	return policy.Location{
		Path:   p,
		Device: fmt.Sprintf("%d:%d", m.Major, m.Minor),
		Inner:  inner,
		Origin: t.origin(deviceNumber{m.Major, m.Minor}, inner),
		FSType: m.FSType,
	}
}

// origin undoes bind mounts. Given a path relative to the root of a filesystem, it returns the file's path under the
// mount that exposes the most of that filesystem. Among equals, the oldest mount wins.
func (t *mountTable) origin(device deviceNumber, inner string) string {
	var origin string
	var widest *mountinfo.Info
	for _, m := range t.byDevice[device] {
		rest, contains := cutDir(inner, m.Root)
		if !contains || (widest != nil && len(m.Root) >= len(widest.Root)) {
			continue
		}
		widest = m
		origin = path.Join(m.Mountpoint, rest)
		if m.Root == "/" {
			break
		}
	}
	return origin
}

// submounts returns the mounts that a recursive bind mount of p would include. p is in the mount m.
func (t *mountTable) submounts(m *mountinfo.Info, p string) []policy.Location {
	var found []policy.Location
	for _, child := range t.children[m.ID] {
		if _, ok := cutDir(child.Mountpoint, p); ok {
			found = append(found, t.locate(child, child.Mountpoint))
			found = append(found, t.submounts(child, p)...)
		}
	}
	return found
}

// cutDir reports whether p is dir or is below it, and returns the part of p after dir.
func cutDir(p, dir string) (rest string, ok bool) {
	rest, ok = strings.CutPrefix(p, strings.TrimSuffix(dir, "/"))
	return rest, ok && (rest == "" || rest[0] == '/')
}

// mainType returns a filesystem's type without its subtype: "fuse" for "fuse.sshfs".
func mainType(fsType string) string {
	name, _, _ := strings.Cut(fsType, ".")
	return name
}
