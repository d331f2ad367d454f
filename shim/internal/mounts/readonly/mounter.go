package readonly

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/mountns"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
)

// These are paths in the guard's namespace.
const (
	anchorsDir = "/anchors"
	emptyDir   = "/empty"
	emptyFile  = "/empty-file"
	// ignoredDir covers a placeholder, and hooksDir one for git's hooks.
	ignoredDir = "/ignored"
	hooksDir   = "/hooks"
)

// sampleHooks are the files that git init copies from its template. It fails unless they exist or can be created.
var sampleHooks = []string{
	"applypatch-msg", "commit-msg", "fsmonitor-watchman", "post-update", "pre-applypatch", "pre-commit", "pre-merge-commit",
	"pre-push", "pre-rebase", "pre-receive", "prepare-commit-msg", "push-to-checkout", "sendemail-validate", "update",
}

// mounter makes the covers and the anchors, and remembers which it has made.
type mounter struct {
	ns *mountns.Namespace
	// anchors is the shared tmpfs at anchorsDir.
	anchors  *opentree.Tree
	anchored map[place]anchor
	lastSlot int
	covered  map[place]cover
}

// anchor is two mounts at one name in anchorsDir. The first shows the file. The second, which is empty, hides it and
// makes it a mount point.
type anchor struct {
	slot    string
	mountID uint64
	file    fileID
}

type cover struct {
	mountID uint64
	// source is ignoredDir or hooksDir. It is empty if the cover shows the host's file.
	source string
}

func newMounter(ns *mountns.Namespace) (*mounter, error) {
	m := &mounter{ns: ns, anchored: map[place]anchor{}, covered: map[place]cover{}}
	err := ns.Do(func() error {
		if err := makeFixedFiles(); err != nil {
			return err
		}
		if err := unix.Mount("bulkhead", anchorsDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
			return os.NewSyscallError("mount", err)
		}
		var err error
		m.anchors, err = opentree.Open(anchorsDir)
		if err != nil {
			return err
		}
		return m.anchors.SetPropagation(unix.MS_SHARED)
	})
	return m, err
}

func makeFixedFiles() error {
	// The namespace's thread has a umask of its own.
	unix.Umask(0)
	for _, dir := range []string{anchorsDir, emptyDir, ignoredDir, hooksDir} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	// git takes an empty directory for an untracked one, which git clean and git stash -u would fail to remove.
	files := map[string]string{emptyFile: "", ignoredDir + "/.gitignore": "*\n"}
	for _, hook := range sampleHooks {
		files[filepath.Join(hooksDir, hook+".sample")] = ""
	}
	for name, content := range files {
		if err := os.WriteFile(name, []byte(content), 0o644); err != nil { //nolint:gosec // Any user may read them.
			return err
		}
	}
	return nil
}

// slaveOf returns a detached slave of a shared mount in the namespace.
func (m *mounter) slaveOf(master *opentree.Tree) (slave *opentree.Tree, err error) {
	err = m.ns.Do(func() error {
		slave, err = opentree.CloneFD(int(master.File().Fd()), true)
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := slave.SetPropagation(unix.MS_SLAVE); err != nil {
		_ = slave.Close()
		return nil, err
	}
	return slave, nil
}

// readOnlyClone returns a private, read-only clone of the mounts at a descriptor, or at a path if file is nil.
func readOnlyClone(file *os.File, path string) (clone *opentree.Tree, err error) {
	if file != nil {
		clone, err = opentree.CloneFD(int(file.Fd()), true)
	} else {
		clone, err = opentree.Clone(path, true)
	}
	if err != nil {
		return nil, err
	}
	if err := errors.Join(clone.SetPropagation(unix.MS_PRIVATE), clone.SetReadOnly()); err != nil {
		_ = clone.Close()
		return nil, err
	}
	return clone, nil
}

// anchor makes a file a mount point in each namespace that has the anchors.
func (m *mounter) anchor(n *node) error {
	err := m.ns.Do(func() error {
		if old, exists := m.anchored[n.place]; exists {
			if old.file == n.id && old.isInPlace(m.anchors) {
				return nil
			}
			if err := m.dropAnchor(n.place); err != nil {
				return err
			}
		}
		return m.addAnchor(n)
	})
	if err != nil {
		return fmt.Errorf("anchor %s: %w", n, err)
	}
	return nil
}

// isInPlace reports false once the host has unlinked the anchored name, even if it has linked the same file there again.
func (a anchor) isInPlace(anchors *opentree.Tree) bool {
	st, err := statAt(anchors.File(), a.slot)
	return err == nil && st.mountID == a.mountID
}

func (m *mounter) addAnchor(n *node) error {
	m.lastSlot++
	slot := strconv.Itoa(m.lastSlot)

	// The clone is not recursive, since the second mount is to hide all that the first one shows.
	shown, err := opentree.CloneFD(int(n.file.Fd()), false)
	if err != nil {
		return err
	}
	defer shown.Close()
	if err := shown.Restrict(opentree.Restrictions{ReadOnly: true, Private: true}); err != nil {
		return err
	}
	if err := shown.AttachNew(filepath.Join(anchorsDir, slot)); err != nil {
		return err
	}
	m.anchored[n.place] = anchor{slot: slot}

	empty := emptyFile
	if n.is(unix.S_IFDIR) {
		empty = emptyDir
	}
	hiding, err := readOnlyClone(nil, empty)
	if err != nil {
		return err
	}
	defer hiding.Close()
	if err := hiding.AttachOn(shown.File()); err != nil {
		return err
	}
	st, err := statAt(hiding.File(), "")
	m.anchored[n.place] = anchor{slot: slot, mountID: st.mountID, file: n.id}
	return err
}

// dropAnchor must run in the namespace.
func (m *mounter) dropAnchor(at place) error {
	slot := filepath.Join(anchorsDir, m.anchored[at].slot)
	delete(m.anchored, at)
	for unix.Unmount(slot, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
		continue
	}
	return os.Remove(slot)
}

// dropAnchorsExcept removes the anchors of the paths that no longer lead to a protected one.
func (m *mounter) dropAnchorsExcept(needed map[place]bool) error {
	return m.ns.Do(func() error {
		for at := range m.anchored {
			if needed[at] {
				continue
			}
			if err := m.dropAnchor(at); err != nil {
				return err
			}
		}
		return nil
	})
}

// cover makes a file read-only in its tree's view. isNew is false if the host has not replaced it since the last time.
func (m *mounter) cover(n *node) (isNew bool, err error) {
	t := n.tree
	if n.isRoot() {
		isNew = !t.readOnly
		t.readOnly = true
		return isNew, m.ns.Do(t.view.SetReadOnly)
	}

	target, err := n.openInView()
	if err != nil {
		return false, err
	}
	defer target.Close()
	current, err := statAt(target, "")
	if err != nil {
		return false, err
	}
	old := m.covered[n.place]
	isNew = old.mountID != current.mountID
	source := coverSource(n)
	if !isNew && (old.source == "" || source != "") {
		return false, nil
	}
	if isNew && current.id != n.id {
		return false, fmt.Errorf("%s has just been replaced: %w", n, unix.ENOENT)
	}

	err = m.ns.Do(func() error {
		file := n.file
		if source != "" {
			file = nil
		}
		clone, err := readOnlyClone(file, source)
		if err != nil {
			return err
		}
		defer clone.Close()
		if err := clone.AttachOn(target); err != nil {
			return err
		}
		st, err := statAt(clone.File(), "")
		m.covered[n.place] = cover{mountID: st.mountID, source: source}
		return err
	})
	if err != nil {
		return false, fmt.Errorf("cover %s: %w", n, err)
	}
	return isNew, nil
}

// coverSource returns what to show in place of a directory that is only a placeholder, and "" for any other file.
func coverSource(n *node) string {
	switch {
	case !n.is(unix.S_IFDIR) || !isUnusedPlaceholder(n):
		return ""
	case isGitHooks(n.place):
		return hooksDir
	default:
		return ignoredDir
	}
}

// close removes the anchors, also from a namespace that outlives the container, such as that of a pod's sandbox.
func (m *mounter) close() {
	if m == nil || m.anchors == nil {
		return
	}
	// Unlike the end of the namespace, this propagates to the slaves.
	_ = m.ns.Do(func() error { return unix.Unmount(anchorsDir, unix.MNT_DETACH) })
	_ = m.anchors.Close()
}
