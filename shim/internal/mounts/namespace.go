package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// Namespace is an open namespace. One namespace has many paths, so it is known by its inode.
type Namespace struct {
	*Source
	info fs.FileInfo
}

// OpenNamespace opens a process's link to a namespace, or a file that one is bound on.
func OpenNamespace(path string) (*Namespace, error) {
	source, err := open(path, false, 0)
	if err != nil {
		return nil, err
	}
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(source.fd, &filesystem); err != nil || filesystem.Type != unix.NSFS_MAGIC {
		_ = source.Close()
		return nil, errors.New("it is not a namespace")
	}
	info, err := source.Stat()
	if err != nil {
		_ = source.Close()
		return nil, err
	}
	return &Namespace{source, info}, nil
}

// NamespaceLink returns a process's link to its namespace. kind is a name in /proc/PID/ns.
func NamespaceLink(pid int, kind string) string { return fmt.Sprintf("/proc/%d/ns/%s", pid, kind) }

// Holds reports whether a process is in the namespace.
func (ns *Namespace) Holds(pid int, kind string) bool {
	info, err := os.Stat(NamespaceLink(pid, kind))
	return err == nil && os.SameFile(ns.info, info)
}

// InUse reports whether the namespace was reached through a process, or has one in it. A single thread
// does not count: CNI plugins and port-forwarding enter a pod's network namespace that way.
func (ns *Namespace) InUse(kind string) (bool, error) {
	// The kernel names a namespace that is not on a mount as in net:[4026531840].
	name, err := ns.Path()
	if err != nil || !filepath.IsAbs(name) {
		return true, err
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return true, err
	}
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && ns.Holds(pid, kind) {
			return true, nil
		}
	}
	return false, nil
}
