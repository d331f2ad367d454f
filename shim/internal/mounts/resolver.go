// Package mounts holds every path operation that a workload could race, for example by replacing a directory with a
// symlink between the check and the use. It reports where files really are, and leaves the decisions to package policy.
//
// A Source is a file that has been opened once with O_PATH. A Resolver describes it for the policy. To pin it is to
// bind-mount that same descriptor at a path that only root can reach, which the backend then mounts in place of the
// path in the spec. See Pins.
package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// These limit the work that one request can cause. The cost of a lookup grows with the length of its path.
const (
	maxPathBytes       = 16 << 20
	maxMountsAndLayers = 100_000
)

// Resolver resolves host paths for one admission. It caches the mount table, the symlinks and its own answers, so all
// checks of that admission see the same host.
//
// The zero value is ready to use. A Resolver is not safe for concurrent use.
type Resolver struct {
	table     *mountTable
	links     map[string]readlinkResult
	locations map[string]policy.Location
	// layers is keyed by device number, as MAJOR:MINOR.
	layers map[string]layerList

	// These count the work done so far, against maxPathBytes and maxMountsAndLayers.
	pathBytes       int
	mountsAndLayers int
	err             error
}

// Err returns the error that made Locate return unresolved paths, if any. The caller must then refuse the request.
func (r *Resolver) Err() error { return r.err }

// chargePath counts a lookup of a path. Once either limit has been exceeded, it always fails.
func (r *Resolver) chargePath(p string) error {
	r.pathBytes += len(p)
	if r.err == nil && r.pathBytes > maxPathBytes {
		const message = "the host's paths need more than %d MiB of lookups; use fewer or shorter paths"
		r.err = fmt.Errorf(message, maxPathBytes>>20)
	}
	return r.err
}

// chargeMounts counts mounts or layers that were examined. Once either limit has been exceeded, it always fails.
func (r *Resolver) chargeMounts(count int) error {
	r.mountsAndLayers += count
	if r.err == nil && r.mountsAndLayers > maxMountsAndLayers {
		const message = "the sources hold more than %d mounts and layers in all; mount fewer or narrower paths"
		r.err = fmt.Errorf(message, maxMountsAndLayers)
	}
	return r.err
}

// loadTable returns the mount table, and reads it on first use.
func (r *Resolver) loadTable() (*mountTable, error) {
	if r.table == nil && r.err == nil {
		r.table, r.err = readMountTable()
	}
	return r.table, r.err
}

// Locate resolves the symlinks in a host path, which need not exist, and finds the filesystem that it is on.
func (r *Resolver) Locate(p string) policy.Location {
	if location, ok := r.locations[p]; ok {
		return location
	}

	table, err := r.loadTable()
	if err == nil {
		err = r.chargePath(p)
	}
	if err != nil {
		return policy.Location{Path: p, Inner: p, Origin: p} // Err reports the error.
	}

	resolved, err := securejoin.SecureJoinVFS("/", p, symlinkFS{r})
	if err != nil {
		resolved = path.Clean(p) // A symlink loop leads to no file.
	}
	location := table.locate(table.mountOf(resolved), resolved)

	if r.locations == nil {
		r.locations = map[string]policy.Location{}
	}
	r.locations[p] = location
	return location
}

// Links returns the symlinks that Locate follows for a host path, and the directories that it leaves by "..".
func (r *Resolver) Links(p string) []policy.Location {
	table, err := r.loadTable()
	if err != nil {
		return nil // Err reports the error.
	}
	walk := &recordingFS{symlinkFS: symlinkFS{r}}
	resolved, _ := securejoin.SecureJoinVFS("/", p, walk) // The links of a loop count too.

	// Every other name on the way is the parent of one of these, or of the file.
	passed := map[string]bool{resolved: true}
	for _, name := range walk.names {
		passed[path.Dir(name)] = true
	}
	var links []policy.Location
	for _, name := range walk.names {
		if !passed[name] {
			passed[name] = true
			links = append(links, table.locate(table.mountOf(name), name))
		}
	}
	return links
}

// Describe returns what a bind mount of s would expose to a container.
func (r *Resolver) Describe(s *Source) (policy.Source, error) {
	p, err := s.Path()
	if err != nil {
		return policy.Source{}, err
	}

	table, err := r.loadTable()
	if err == nil && table.byID[s.mountID] == nil {
		// Opening the source may have triggered an automount since the table was read.
		r.table = nil
		table, err = r.loadTable()
	}
	if err != nil {
		return policy.Source{}, err
	}

	mount := table.byID[s.mountID]
	if mount == nil {
		return policy.Source{}, errors.New("it is not on a mount of this host")
	}
	if _, ok := cutDir(p, mount.Mountpoint); !ok {
		return policy.Source{}, errors.New("its mount moved while it was being checked")
	}

	described := policy.Source{Location: table.locate(mount, p), Type: s.mode}
	if s.recursive && s.mode.IsDir() {
		described.Submounts = table.submounts(mount, p)
	}
	return described, r.chargeMounts(1 + len(described.Submounts))
}

// File describes the file at a path that Locate has resolved. It does not follow a symlink in the last component.
func File(resolved string) (policy.File, error) {
	var st unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, resolved, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_TYPE|unix.STATX_NLINK, &st)
	if err != nil {
		return policy.File{}, err
	}
	return policy.File{
		Type:  fileType(uint32(st.Mode)),
		Links: st.Nlink,
		Major: int64(st.Rdev_major),
		Minor: int64(st.Rdev_minor),
	}, nil
}

// readlinkResult is the result of readlink(2). That one call distinguishes a symlink, any other file (EINVAL) and a
// missing one (ENOENT), so no lstat(2) is needed.
type readlinkResult struct {
	target string
	err    error
}

// remoteFilesystems are treated as having no symlinks, so that an unresponsive server cannot block every admission.
var remoteFilesystems = []string{"autofs", "nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "fuse"}

// readlink caches its results, because the policy's protected paths share most of their components.
func (r *Resolver) readlink(p string) readlinkResult {
	if result, ok := r.links[p]; ok {
		return result
	}

	var result readlinkResult
	switch {
	case errors.Is(r.links[path.Dir(p)].err, unix.ENOENT):
		result.err = unix.ENOENT
	case slices.Contains(remoteFilesystems, mainType(r.table.mountOf(p).FSType)):
		result.err = unix.EINVAL
	default:
		result.target, result.err = Readlinkat(unix.AT_FDCWD, p)
	}

	if r.links == nil {
		r.links = map[string]readlinkResult{}
	}
	r.links[p] = result
	return result
}

// symlinkFS is a securejoin.VFS that is backed by a Resolver's cache. Only symlinks exist in it, which is enough
// because securejoin treats every other kind of file like a missing one.
type symlinkFS struct{ resolver *Resolver }

func (s symlinkFS) Lstat(name string) (fs.FileInfo, error) {
	if err := s.resolver.chargePath(name); err != nil {
		return nil, err
	}
	if result := s.resolver.readlink(path.Clean(name)); result.err != nil {
		return nil, fs.ErrNotExist
	}
	return symlinkInfo{}, nil
}

func (s symlinkFS) Readlink(name string) (string, error) {
	result := s.resolver.readlink(path.Clean(name))
	if result.err != nil {
		return "", result.err
	}
	return result.target, s.resolver.chargePath(result.target)
}

// recordingFS is a symlinkFS that notes each name that is looked up.
type recordingFS struct {
	symlinkFS
	names []string
}

func (s *recordingFS) Lstat(name string) (fs.FileInfo, error) {
	s.names = append(s.names, path.Clean(name))
	return s.symlinkFS.Lstat(name)
}

// symlinkInfo implements only Mode, which is all that securejoin calls.
type symlinkInfo struct{ fs.FileInfo }

func (symlinkInfo) Mode() fs.FileMode { return fs.ModeSymlink }
