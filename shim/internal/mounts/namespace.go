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

// Namespace is an open Linux namespace. Many paths lead to one namespace, so it is identified by its nsfs inode.
type Namespace struct {
	*Source
	info fs.FileInfo
}

// OpenNamespace opens a namespace through a link in /proc/PID/ns, or through a file on which one is bind-mounted.
func OpenNamespace(path string) (*Namespace, error) {
	source, err := openSource(path, followAllLinks)
	if err != nil {
		return nil, err
	}

	var filesystem unix.Statfs_t
	err = unix.Fstatfs(source.fd, &filesystem)
	if err != nil || filesystem.Type != unix.NSFS_MAGIC {
		_ = source.Close()
		return nil, errors.New("it is not a namespace")
	}

	info, err := source.Stat()
	if err != nil {
		_ = source.Close()
		return nil, err
	}
	return &Namespace{Source: source, info: info}, nil
}

// NamespaceLink returns the path of a process's namespace. kind is a name in /proc/PID/ns, such as "net".
func NamespaceLink(pid int, kind string) string {
	return fmt.Sprintf("/proc/%d/ns/%s", pid, kind)
}

// Holds reports whether a process is in the namespace.
func (ns *Namespace) Holds(pid int, kind string) bool {
	info, err := os.Stat(NamespaceLink(pid, kind))
	return err == nil && os.SameFile(ns.info, info)
}

// InUse reports whether the namespace was opened through a process, or has a process in it. On an error it returns true.
//
// Only thread group leaders count, because CNI plugins and port forwarding enter a pod's network namespace on one thread.
func (ns *Namespace) InUse(kind string) (bool, error) {
	name, err := ns.Path()
	if err != nil {
		return true, err
	}
	// A namespace that was opened through /proc, and not through a bind mount, has a name like net:[4026531840].
	if !filepath.IsAbs(name) {
		return true, nil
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
