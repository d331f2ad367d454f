package firecracker

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// snapshot is the path of the directory that holds one snapshot. The directory may not exist.
//
// A snapshot is of a guest that has booted and mounted its empty disk, but knows nothing of any workload. The first machine
// of each kind saves one during its boot, and later ones are restored from it.
type snapshot string

// snapshot returns the snapshot for a machine with m's size and number of interfaces. m.snapshotDir must be set.
func (m *machine) snapshot() snapshot {
	return snapshot(filepath.Join(m.snapshotDir, strconv.Itoa(len(m.taps))))
}

func (s snapshot) file(name string) string { return filepath.Join(string(s), name) }

// manifest describes a snapshot's other files. It is written last, so a snapshot without one is incomplete.
type manifest struct {
	StateSHA256 string `json:"state_sha256"`
	MemoryStamp string `json:"memory_stamp"`
	DiskStamp   string `json:"disk_stamp"`
	HostBootID  string `json:"node_boot"`
	// AgentTimeout is that of the machine that saved the snapshot. A restore loads no kernel to derive one from.
	AgentTimeout time.Duration `json:"patience"`
}

const manifestFile = "label.json"

// describe returns a manifest for the snapshot's files as they are now.
func (s snapshot) describe(hostBootID string, agentTimeout time.Duration) manifest {
	state, _ := os.ReadFile(s.file(protocol.StateFile))
	return manifest{
		StateSHA256:  fmt.Sprintf("%x", sha256.Sum256(state)),
		MemoryStamp:  fileStamp(s.file(protocol.MemoryFile)),
		DiskStamp:    fileStamp(s.file(protocol.DiskFile)),
		HostBootID:   hostBootID,
		AgentTimeout: agentTimeout,
	}
}

// verify returns the stored manifest, and whether the snapshot's files still match it.
func (s snapshot) verify() (stored manifest, intact bool) {
	if err := readJSON(s.file(manifestFile), &stored); err != nil {
		return manifest{}, false
	}
	return stored, stored == s.describe(stored.HostBootID, stored.AgentTimeout)
}

// usable reports whether a VM may be restored from the snapshot, and returns the agent timeout for such a VM.
//
// Firecracker exits on a snapshot that it cannot load, and that fails the container. So a snapshot is not tried after the
// host has rebooted, when the TSC frequency or KVM's settings may differ.
func (s snapshot) usable() (agentTimeout time.Duration, ok bool) {
	stored, intact := s.verify()
	return stored.AgentTimeout, intact && stored.HostBootID == hostBootID()
}

func hostBootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// invalidate makes the next machine of this kind boot cold and replace the snapshot.
func (s snapshot) invalidate() { _ = os.Remove(s.file(manifestFile)) }

// saveSnapshot adds a snapshot of the guest to the cache. It does nothing while another machine is saving one.
func (m *machine) saveSnapshot(ctx context.Context, api *os.File) error {
	// The cache's lock keeps two machines from counting on the same free space. The snapshot directory's lock tells
	// StaleCacheDirs that an incomplete snapshot in it is still being written.
	for _, dir := range []string{m.cacheDir, m.snapshotDir} {
		lock, err := tryLockDir(dir)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil
		}
		if err != nil {
			return err
		}
		defer lock.Close()
	}

	s := m.snapshot()
	if _, ok := s.usable(); ok {
		return nil
	}
	if err := os.RemoveAll(string(s)); err != nil {
		return err
	}
	hasRoom := trimCache(m.cacheDir, maxCacheBytes-maxSnapshotBytes)
	if !hasRoom {
		return fmt.Errorf("%s has no room for another within its %d GiB", m.cacheDir, maxCacheBytes>>30)
	}

	if err := m.writeSnapshot(ctx, api, s); err != nil {
		removeErr := os.RemoveAll(string(s))
		return errors.Join(err, removeErr)
	}
	return nil
}

func (m *machine) writeSnapshot(ctx context.Context, api *os.File, s snapshot) error {
	if err := os.Mkdir(string(s), 0o755); err != nil {
		return err
	}
	// Whatever the umask is, the user of every Firecracker must be able to read it.
	if err := os.Chmod(string(s), 0o755); err != nil {
		return err
	}

	defer os.Remove(filepath.Join(m.chroot(), protocol.StateFile))
	defer os.Remove(filepath.Join(m.chroot(), protocol.MemoryFile))
	if err := runVMM(ctx, m, api, protocol.CommandSnapshot, protocol.VMMSnapshot, &protocol.Empty{}); err != nil {
		return err
	}

	// The files are copied rather than moved, because this Firecracker is about to run a workload. If it kept a descriptor
	// of the cached files, it could change what other VMs start from.
	room := int64(maxSnapshotBytes)
	for _, name := range []string{protocol.DiskFile, protocol.StateFile, protocol.MemoryFile} {
		size, err := s.store(filepath.Join(m.chroot(), name), room)
		if err != nil {
			return err
		}
		room -= size
	}

	data, err := json.Marshal(s.describe(hostBootID(), m.agentTimeout))
	if err != nil {
		return err
	}
	return os.WriteFile(s.file(manifestFile), data, 0o600)
}

// store copies a file with at most limit bytes of data into the snapshot, and syncs it. It returns the size without holes.
func (s snapshot) store(src string, limit int64) (int64, error) {
	dst, err := os.OpenFile(s.file(filepath.Base(src)), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return 0, err
	}
	defer dst.Close()

	size, err := copyFile(dst, src, limit)
	if err != nil {
		return 0, err
	}
	if err := dst.Chmod(0o444); err != nil {
		return 0, err
	}
	return size, dst.Sync()
}
