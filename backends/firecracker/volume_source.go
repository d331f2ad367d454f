package firecracker

import (
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// dirID identifies a directory of the host. Each container has its own pin of a volume, so a path would not.
type dirID struct{ device, inode uint64 }

// volumeSource is the host's directory behind a bind mount that a pod's containers can share.
type volumeSource struct {
	path string
	dir  dirID
	// subPath is the part of the directory that is mounted. It is empty for all of it.
	subPath string
	// podOwned is true for an emptyDir and for the pod's /dev/shm, which nothing outside the pod uses.
	podOwned bool
	// joinOnly is true if the mount may use a volume that is mounted already, but must not add one. A volume is writable
	// for the guest, and a read-only mount of the host's files must not make them so.
	joinOnly bool

	stat   unix.Stat_t
	statfs unix.Statfs_t
}

// findVolumeSource describes the source of the bind mount with the given index, and reports whether it can be a volume.
func findVolumeSource(decision *policy.Decision, index int) (source volumeSource, shareable bool, err error) {
	mount := decision.Spec.Mounts[index]
	source.path = mount.Source

	if i := slices.IndexFunc(decision.PodVolumes, func(v policy.PodVolume) bool { return v.Mount == index }); i >= 0 {
		source.podOwned = true
		if v := decision.PodVolumes[i]; v.SubPath != "" && isSubPath(v.Dir, v.SubPath, mount.Source) {
			source.path = v.Dir
			source.subPath = v.SubPath
		}
	} else if mount.Destination == policy.PodShm {
		// This is the host's own /dev/shm, which addBinds replaces.
		return source, false, nil
	}
	source.joinOnly = !source.podOwned && policy.ReadOnly(mount)

	if err := unix.Stat(source.path, &source.stat); err != nil {
		return source, false, err
	}
	if err := unix.Statfs(source.path, &source.statfs); err != nil {
		return source, false, err
	}
	source.dir = dirID{source.stat.Dev, source.stat.Ino}
	if source.stat.Mode&unix.S_IFMT != unix.S_IFDIR || source.statfs.Flags&unix.ST_RDONLY != 0 {
		return source, false, nil
	}

	// Two containers may have been admitted with different submounts of one directory.
	covered, err := hasSubmounts(source.path)
	return source, !covered, err
}

func hasSubmounts(dir string) (bool, error) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return false, err
	}
	submounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		isBelow := strings.HasPrefix(m.Mountpoint, dir+"/")
		return !isBelow, isBelow
	})
	return len(submounts) > 0, err
}

// isSubPath reports whether subPath in dir is the file that was admitted and pinned.
func isSubPath(dir, subPath, pin string) bool {
	dirFD, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(dirFD)
	fd, err := unix.Openat2(dirFD, subPath, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if err != nil {
		return false
	}
	defer unix.Close(fd)

	var found, pinned unix.Stat_t
	return unix.Fstat(fd, &found) == nil && unix.Stat(pin, &pinned) == nil && found.Dev == pinned.Dev && found.Ino == pinned.Ino
}

// asTmpfs returns a tmpfs for the guest that can stand in for the source, or nil if the source must be served.
//
// That is for /dev/shm and an emptyDir in memory. Through FUSE, each of their pages would be in both the host's memory and
// the guest's, would not count toward the container's limit, and would be written back whenever shared memory changed.
func (s *volumeSource) asTmpfs() *protocol.Tmpfs {
	// The root of a tmpfs is the first inode that it allocates. Any other directory does not have the size to itself.
	const rootInode = 1
	if !s.podOwned || s.statfs.Type != unix.TMPFS_MAGIC || s.stat.Ino != rootInode || hasFiles(s.path) {
		return nil
	}
	//nolint:gosec // Neither field is negative.
	return &protocol.Tmpfs{
		Size: s.statfs.Blocks * uint64(s.statfs.Bsize),
		UID:  s.stat.Uid,
		GID:  s.stat.Gid,
		Mode: s.stat.Mode &^ unix.S_IFMT,
		// These flags of statfs(2) have the same values as those of mount(2).
		Flags: uintptr(s.statfs.Flags & (unix.ST_NOSUID | unix.ST_NODEV | unix.ST_NOEXEC)),
	}
}

// hasFiles reports whether a tree may hold anything but directories, which the kubelet makes for each subPath.
func hasFiles(dir string) bool {
	err := filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			return fs.ErrExist
		}
		return err
	})
	return err != nil
}
