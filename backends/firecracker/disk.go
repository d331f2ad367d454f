package firecracker

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
)

// makeDisk makes the sparse disk for the writable layers. The node never reads it once a workload has run.
func (m *machine) makeDisk(ctx context.Context) (err error) {
	// It is made outside the jail, which is Firecracker's to change by now.
	path := filepath.Join(m.dir, wire.DiskFile)
	disk, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer disk.Close()
	if m.origin != "" {
		_, err = copySparse(disk, m.origin.file(wire.DiskFile), maxSnapshotBytes)
	} else if err = disk.Truncate(m.disk); err == nil {
		err = oci.Run(exec.CommandContext(ctx, m.install.mkfs, "-qF", "-m0", "-b4096", "-O", "^has_journal,^resize_inode,sparse_super2",
			"-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", path))
	}
	if err != nil {
		return err
	}
	return errors.Join(disk.Chown(m.uid(), m.uid()), os.Rename(path, filepath.Join(m.root(), wire.DiskFile)))
}

var errTooLarge = errors.New("the snapshot is too large to keep")

// copySparse copies a file, and leaves its holes as they are. It returns how much data it copied, and fails rather
// than copy more than limit.
func copySparse(target *os.File, from string, limit int64) (copied int64, err error) {
	source, err := os.OpenFile(from, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return 0, err
	}
	defer source.Close()
	size, err := source.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	for end := int64(0); ; {
		start, err := source.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return copied, target.Truncate(size)
		}
		if err != nil {
			return copied, err
		}
		end, err = source.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return copied, err
		}
		if end-start > limit-copied {
			return copied, errTooLarge
		}
		n, err := io.Copy(io.NewOffsetWriter(target, start), io.NewSectionReader(source, start, end-start))
		copied += n
		if err != nil {
			return copied, err
		}
	}
}
