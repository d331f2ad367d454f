package readonly

import (
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// walk resolves one path as the host's kernel would. It anchors what it passes, and covers what it ends at.
type walk struct {
	*pass
	// reason is the Cover.Reason to report, if any.
	reason string
	// parentMustExist allows a placeholder only for the last name, and existingOnly for none.
	parentMustExist, existingOnly bool
	// mountPoint is set for a walk that only creates one.
	mountPoint *policy.MountPoint
	// link is the symlink that the walk started from, if it did.
	link string

	// dir is the host directory that the walk has reached, and rest has the names that are left.
	dir      string
	rest     []string
	symlinks int
}

// follow walks a path that is relative to a real directory of the host, or absolute.
func (w *walk) follow(dir, target string) error {
	w.dir = dir
	w.push(target)
	for len(w.rest) > 0 {
		name := w.rest[0]
		w.rest = w.rest[1:]
		done, err := w.step(path.Join(w.dir, name))
		if isGone(err) {
			w.changed = true
			return nil
		}
		if done || err != nil {
			return err
		}
	}
	return w.finish()
}

// push puts the names of a path in front of those that are left.
func (w *walk) push(target string) {
	if path.IsAbs(target) {
		w.dir = "/"
	}
	names := slices.DeleteFunc(strings.Split(target, "/"), func(name string) bool { return name == "" || name == "." })
	w.rest = append(names, w.rest...)
}

// pushSymlink reports false if the path has too many symlinks to lead anywhere.
func (w *walk) pushSymlink(target string) bool {
	w.symlinks++
	w.push(target)
	return w.symlinks <= policy.MaxSymlinks
}

// step moves on to next. done is true if the walk cannot go further, and has nothing left to cover.
func (w *walk) step(next string) (done bool, err error) {
	paths := w.treePathsOf(next)
	if len(paths) == 0 {
		return w.stepOutside(next), nil
	}
	// Only a mount that has the file's directory lets the workload replace the file.
	at := paths[max(0, slices.IndexFunc(paths, func(p treePath) bool { return !p.isRoot() }))]

	n, err := w.openOrCreate(at)
	if n == nil {
		return true, err
	}
	defer n.close()
	if !w.isCovered(at.parent()) {
		if err := w.anchor(n); err != nil {
			return true, err
		}
	}

	if n.is(unix.S_IFLNK) {
		target, err := n.readLink()
		return err != nil || !w.pushSymlink(target), err
	}
	w.dir = next
	if !n.is(unix.S_IFDIR) {
		// A file that is in the way is covered in place of the path. A worktree's .git is one, and says where the path is.
		w.rest = nil
	}
	return false, nil
}

// stepOutside moves on to a path that the workload cannot change. A symlink there may lead back into a mount.
func (w *walk) stepOutside(next string) (done bool) {
	target, err := os.Readlink(next)
	if err == nil {
		return !w.pushSymlink(target)
	}
	w.dir = next
	return !errors.Is(err, unix.EINVAL)
}

// openOrCreate opens the file at a path, or a new placeholder. It returns nil if there is neither.
func (w *walk) openOrCreate(at treePath) (*node, error) {
	if at.isRoot() {
		return at.openNode()
	}
	// The watch comes first, so that no change after the lookup goes unseen.
	if err := w.guard.watcher.watchName(at); err != nil {
		return nil, err
	}
	n, err := at.openNode()
	if !isMissing(err) {
		return n, err
	}

	isLast := len(w.rest) == 0
	lacksParent := w.parentMustExist && !isLast && w.symlinks == 0
	if w.existingOnly || lacksParent || w.isCovered(at.parent()) {
		return nil, nil //nolint:nilnil // It needs no placeholder. The watch reports if it appears.
	}
	if !w.create {
		w.incomplete = true
		return nil, nil //nolint:nilnil // A later pass creates it.
	}

	isDir := !isLast || !isGitFile(at)
	if isLast && w.mountPoint != nil {
		isDir = w.mountPoint.Dir
	}
	err = w.guard.placeholders.create(at, isDir)
	if errors.Is(err, unix.EROFS) || isMissing(err) && at.parent().isRoot() {
		return nil, nil //nolint:nilnil // Nothing can be created in a read-only filesystem, or in a removed directory.
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	return at.openNode()
}

// finish covers the file that the walk has ended at.
func (w *walk) finish() error {
	paths := w.treePathsOf(w.dir)
	// A symlink to a directory above itself stands for the workspace, and not for a protected file.
	_, leadsAboveLink := relativeTo(w.dir, w.link)
	if len(paths) == 0 || w.mountPoint != nil || leadsAboveLink {
		return nil
	}
	reason := w.reason
	if reason == "" && w.symlinks > 0 {
		reason = "made read-only, since a protected path leads to it through a symlink"
	}
	err := w.cover(paths[0], reason)
	if isGone(err) {
		w.changed = true
		return nil
	}
	return err
}
