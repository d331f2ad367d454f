package firecracker

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/sparse"
)

// makeDisk creates the sparse disk image for the writable layers. The host never reads it once a workload has run.
func (m *machine) makeDisk(ctx context.Context) error {
	// Firecracker can already change the chroot, so the image is prepared outside it and then moved in.
	path := filepath.Join(m.dir, protocol.DiskFile)
	disk, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer disk.Close()

	if m.restoredFrom != "" {
		_, err = copyFile(disk, m.restoredFrom.file(protocol.DiskFile), maxSnapshotBytes)
	} else {
		err = m.formatDisk(ctx, disk)
	}
	if err != nil {
		return err
	}

	if err := disk.Chown(m.uid(), m.uid()); err != nil {
		return err
	}
	return os.Rename(path, filepath.Join(m.chroot(), protocol.DiskFile))
}

// formatDisk creates an ext4 filesystem in disk. It leaves out the journal and the backup superblocks, and does not zero
// the inode tables, so that the image stays almost all holes.
func (m *machine) formatDisk(ctx context.Context, disk *os.File) error {
	if err := disk.Truncate(m.size.disk); err != nil {
		return err
	}
	return oci.Run(exec.CommandContext(ctx, m.install.mkfs,
		"-qF", "-m0", "-b4096",
		"-O", "^has_journal,^resize_inode,sparse_super2",
		"-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0",
		disk.Name()))
}

// copyFile copies the file at src to dst as sparse.Copy does. It does not follow a symlink, since src may be in the chroot.
func copyFile(dst *os.File, src string, limit int64) (int64, error) {
	source, err := os.OpenFile(src, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return 0, err
	}
	defer source.Close()
	return sparse.Copy(dst, source, limit)
}
