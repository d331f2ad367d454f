package admission

import (
	"errors"
	"fmt"
	"maps"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/ledger"
)

// Ledger returns what lasts across the container's restarts. It must be called before Close.
func (t *Result) Ledger() (*ledger.Ledger, error) {
	root := t.sources[policy.RootFS]
	if root == nil {
		return nil, errNoRoot
	}
	path, err := root.Path()
	if err != nil {
		return nil, err
	}
	identity, err := root.Stat()
	if err != nil {
		return nil, err
	}
	return ledger.New(path, identity, t.namespace, t.id), nil
}

var errNoRoot = errors.New("the container's root is not open")

// programAt returns the file at a path in the root that has no symlinks, if that could be a program.
func (t *Result) programAt(path string) (file ledger.File, found bool) {
	stat, err := t.sources[policy.RootFS].StatInside(path)
	// An empty file is the mount point that a runtime made for the cover of a missing program.
	if err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Size == 0 {
		return ledger.File{}, false
	}
	return ledger.File{Path: path, Inode: stat.Ino, Size: stat.Size}, true
}

// deniedBefore returns where a denied program led in an earlier run of the container, or nothing.
func (t *Result) deniedBefore(program string) (string, error) {
	kept, err := t.Ledger()
	if errors.Is(err, errNoRoot) {
		return "", nil // a spec can be checked without its image
	}
	if err != nil {
		return "", err
	}
	entry, err := kept.Read()
	if err != nil {
		return "", err
	}
	before, known := entry.Denied[program]
	if !known {
		return "", nil
	}
	// A covered file cannot be removed or renamed, but the directories above it can be renamed.
	if now, _ := t.programAt(before.Path); now != before {
		return "", fmt.Errorf("%s has been moved or replaced since the container last ran", before.Path)
	}
	return before.Path, nil
}

// rememberDenied stores where the denied programs lead now, unless that is known from an earlier run.
func (t *Result) rememberDenied() error {
	if t.Ephemeral || t.Spec.Root.Readonly {
		return nil // the workload cannot change what its next run starts with
	}
	found := map[string]ledger.File{}
	for program, path := range t.Monitor.Denied {
		if file, exists := t.programAt(path); exists {
			found[program] = file
		}
	}
	if len(found) == 0 {
		return nil
	}
	kept, err := t.Ledger()
	if err != nil {
		return err
	}
	err = kept.Update(func(entry *ledger.Entry) {
		maps.Copy(found, entry.Denied)
		entry.Denied = found
	})
	if err != nil && !errors.Is(err, unix.EROFS) {
		return fmt.Errorf("%w; a deny rule needs a root with extended attributes, or a read-only one", err)
	}
	return nil
}
