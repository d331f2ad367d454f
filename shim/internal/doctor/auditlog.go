package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// examineAuditLog checks that a shim could append to the audit log. It writes nothing.
func examineAuditLog(path string) Finding {
	const (
		subject     = "audit log"
		consequence = ", so every container is refused"
	)
	unwritable := func(err error) Finding {
		message := fmt.Sprintf("%s cannot be written (%v)", path, err)
		return problem(subject, message, "run doctor as root, or change audit.path")
	}

	// The shim creates the file and any missing directories.
	existing, info, err := nearestExisting(path)
	if err != nil {
		return unwritable(err)
	}
	if err := unix.Access(existing, unix.W_OK); err != nil {
		return unwritable(err)
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(existing, &disk); err != nil {
		return unwritable(err)
	}

	if existing == path && !info.Mode().IsRegular() {
		return problem(subject, path+" is not a regular file"+consequence, "remove it, or change audit.path")
	}
	// Some filesystems, such as a tmpfs with no size limit, report no blocks at all.
	if disk.Blocks > 0 && disk.Bfree == 0 {
		return problem(subject, "the disk of "+path+" is full"+consequence, "free some space, and rotate the log")
	}
	return passed(subject, path)
}

// nearestExisting returns path if it exists, and otherwise its closest ancestor that does.
func nearestExisting(path string) (string, fs.FileInfo, error) {
	for {
		info, err := os.Lstat(path)
		if !errors.Is(err, fs.ErrNotExist) {
			return path, info, err
		}
		path = filepath.Dir(path)
	}
}
