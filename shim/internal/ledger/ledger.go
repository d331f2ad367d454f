// Package ledger stores a container's ledger: the state that must survive a restart of the container, which is how
// much it has written to the audit log, and which files its denied programs are.
//
// A restart creates a new bundle and a new shim, and no shim is told when a container is removed, so no file of the
// shim's has the right lifetime. The ledger is therefore an extended attribute of the container's root directory, which
// is stored in its snapshot and removed with it. The attribute is in the trusted.* namespace, so only a process with
// CAP_SYS_ADMIN on the host can read or change it.
package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	xattrName = "trusted.bulkhead"
	// maxXattrSize is the kernel's XATTR_SIZE_MAX.
	maxXattrSize = 64 << 10
)

// Entry is the value of the attribute, which is stored as JSON. Later releases may only add fields.
type Entry struct {
	// Container is NAMESPACE/ID. If the directory is reused as the root of another container, the entry is ignored.
	Container string `json:"container"`
	// Logged is how many bytes of monitoring events the container has written to the audit log.
	Logged int64 `json:"logged,omitempty"`
	// Denied maps each denied program to the file that its path resolved to when it was first masked.
	Denied map[string]File `json:"denied,omitempty"`
}

// File identifies a file in the container's root filesystem.
type File struct {
	Path  string `json:"path"`
	Inode uint64 `json:"inode"`
	Size  int64  `json:"size"`
}

// Ledger reads and writes the Entry of one container. It opens the root directory for each operation, because an open
// descriptor would keep the mount busy.
type Ledger struct {
	root string
	// rootInfo identifies the directory that was admitted, since the path may lead to another one later.
	rootInfo  os.FileInfo
	container string
}

// New returns the ledger of a container. rootInfo describes the directory at root, as admission saw it.
func New(root string, rootInfo os.FileInfo, namespace, id string) *Ledger {
	return &Ledger{root: root, rootInfo: rootInfo, container: namespace + "/" + id}
}

func (l *Ledger) openRoot() (*os.File, error) {
	dir, err := os.OpenFile(l.root, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	info, err := dir.Stat()
	if err != nil || !os.SameFile(info, l.rootInfo) {
		_ = dir.Close()
		return nil, fmt.Errorf("%s is no longer the container's root", l.root)
	}
	return dir, nil
}

// Read returns the entry. It is empty on a container's first run, and on a filesystem without extended attributes.
func (l *Ledger) Read() (Entry, error) {
	dir, err := l.openRoot()
	if err != nil {
		return Entry{}, err
	}
	defer dir.Close()

	data := make([]byte, maxXattrSize)
	size, err := unix.Fgetxattr(int(dir.Fd()), xattrName, data)
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
		return Entry{}, nil
	}
	if err != nil {
		return Entry{}, fmt.Errorf("read the attribute %s of the root: %w", xattrName, err)
	}

	var entry Entry
	if err := json.Unmarshal(data[:size], &entry); err != nil {
		return Entry{}, fmt.Errorf("read the attribute %s of the root: %w", xattrName, err)
	}
	if entry.Container != l.container {
		return Entry{}, nil
	}
	return entry, nil
}

// Update reads the entry, applies change to it and writes it back. It takes no lock, so the caller must serialize the
// updates of one container.
func (l *Ledger) Update(change func(*Entry)) error {
	entry, err := l.Read()
	if err != nil {
		return err
	}
	change(&entry)
	entry.Container = l.container
	data, err := json.Marshal(entry)
	if err != nil {
		return err
	}

	dir, err := l.openRoot()
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Fsetxattr(int(dir.Fd()), xattrName, data, 0); err != nil {
		return fmt.Errorf("set the attribute %s of the root: %w", xattrName, err)
	}
	return nil
}
