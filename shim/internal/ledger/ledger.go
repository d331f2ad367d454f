// Package ledger keeps what must last from one run of a container to the next.
//
// A restart makes a new bundle and a new shim, and no shim is told when a container is removed.
// So the ledger is an extended attribute of the container's root directory, which lives in its
// snapshot and goes with that. Only a process with CAP_SYS_ADMIN on the host can see a trusted.* attribute.
package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	attribute = "trusted.bulkhead"
	// maxSize is the kernel's limit on an attribute.
	maxSize = 64 << 10
)

// Entry is what is kept. Later releases only add fields.
type Entry struct {
	// Container is NAMESPACE/ID. A directory that is given as the root of another container starts afresh.
	Container string `json:"container"`
	// Logged is how many bytes of events the container has added to the audit log.
	Logged int64 `json:"logged,omitempty"`
	// Denied has the file that each denied program led to when it was first covered.
	Denied map[string]File `json:"denied,omitempty"`
}

// File is a file in the container's root.
type File struct {
	Path  string `json:"path"`
	Inode uint64 `json:"inode"`
	Size  int64  `json:"size"`
}

// Ledger is that of one container. It holds no descriptor, which would keep the root mounted.
type Ledger struct {
	root string
	// identity is of the directory that was admitted, since its path may come to lead elsewhere.
	identity  os.FileInfo
	container string
}

// New returns the ledger in the directory at root, which identity describes.
func New(root string, identity os.FileInfo, namespace, id string) *Ledger {
	return &Ledger{root: root, identity: identity, container: namespace + "/" + id}
}

func (l *Ledger) open() (*os.File, error) {
	dir, err := os.OpenFile(l.root, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	info, err := dir.Stat()
	if err != nil || !os.SameFile(info, l.identity) {
		_ = dir.Close()
		return nil, fmt.Errorf("%s is no longer the container's root", l.root)
	}
	return dir, nil
}

// Read returns the entry, which is empty on a container's first run.
func (l *Ledger) Read() (Entry, error) {
	dir, err := l.open()
	if err != nil {
		return Entry{}, err
	}
	defer dir.Close()
	data := make([]byte, maxSize)
	size, err := unix.Fgetxattr(int(dir.Fd()), attribute, data)
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
		return Entry{}, nil
	}
	if err != nil {
		return Entry{}, fmt.Errorf("read the attribute %s of the root: %w", attribute, err)
	}
	var entry Entry
	if err := json.Unmarshal(data[:size], &entry); err != nil {
		return Entry{}, fmt.Errorf("read the attribute %s of the root: %w", attribute, err)
	}
	if entry.Container != l.container {
		return Entry{}, nil
	}
	return entry, nil
}

// Update changes the entry. Calls for one container must not overlap.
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
	dir, err := l.open()
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := unix.Fsetxattr(int(dir.Fd()), attribute, data, 0); err != nil {
		return fmt.Errorf("set the attribute %s of the root: %w", attribute, err)
	}
	return nil
}
