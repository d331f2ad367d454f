package firecracker

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// A snapshot is of a guest that has booted, mounted its empty disk, and been told nothing. The first
// machine of each kind makes it in passing, and later ones start from it.

// snapshotsDir has a shelf for each kind of machine, and each shelf a snapshot for each number of interfaces.
const snapshotsDir = "/var/cache/bulkhead/snapshots"

const (
	// maxShelves bounds the number of sizes that have snapshots.
	maxShelves = 16
	// shelfLife is how long after its last use a shelf may make way for another.
	shelfLife = time.Hour
)

// fingerprint is equal for installations with the very same files.
func (i *installation) fingerprint() string {
	var text strings.Builder
	for _, path := range []string{i.firecracker, i.jailer, i.kernel, i.initrd} {
		fmt.Fprintln(&text, path, stamp(path))
	}
	return text.String()
}

// stamp changes whenever a file does.
func stamp(path string) string {
	var st unix.Stat_t
	_ = unix.Stat(path, &st)
	return fmt.Sprint(st.Size, " ", st.Ctim.Nano())
}

// processor describes what a guest keeps of the node's CPU and KVM.
func processor() string {
	var text strings.Builder
	if f, err := os.Open("/proc/cpuinfo"); err == nil {
		defer f.Close()
		first, _ := io.ReadAll(io.LimitReader(f, 4096))
		block, _, _ := strings.Cut(string(first), "\n\n")
		for line := range strings.Lines(block) {
			if key, _, _ := strings.Cut(line, ":"); slices.Contains([]string{"model", "model name", "stepping", "microcode", "flags"}, strings.TrimSpace(key)) {
				text.WriteString(line)
			}
		}
	}
	kernel, _ := os.ReadFile("/proc/version")
	return text.String() + string(kernel)
}

// findShelf returns the folder for the snapshots of such a machine, or nothing if there is no room for it.
func findShelf(root string, install *installation, s size) string {
	key := sha256.Sum256(fmt.Append(nil, install.fingerprint(), processor(), kernelArguments, s.cpus, s.memory, s.disk))
	shelf := filepath.Join(root, fmt.Sprintf("%x", key[:12]))
	if now := time.Now(); os.Chtimes(shelf, now, now) == nil {
		return shelf
	}
	shelves, _ := os.ReadDir(root)
	kept := len(shelves)
	for _, other := range shelves {
		if info, err := other.Info(); kept >= maxShelves && err == nil && time.Since(info.ModTime()) > shelfLife && os.RemoveAll(filepath.Join(root, other.Name())) == nil {
			kept--
		}
	}
	if kept >= maxShelves || os.MkdirAll(root, 0o700) != nil {
		return ""
	}
	// Firecracker's user reads it, through a mount in its jail.
	if _ = os.Mkdir(shelf, 0o755); os.Chmod(shelf, 0o755) != nil {
		return ""
	}
	return shelf
}

// snapshot is the folder of one, which may not exist.
type snapshot string

func (m *machine) snapshot(interfaces int) snapshot {
	return snapshot(filepath.Join(m.shelf, strconv.Itoa(interfaces)))
}

func (s snapshot) file(name string) string { return filepath.Join(string(s), name) }

// label is written last, and vouches for the other files.
type label struct {
	State    string        `json:"state_sha256"`
	Memory   string        `json:"memory_stamp"`
	Disk     string        `json:"disk_stamp"`
	NodeBoot string        `json:"node_boot"`
	Patience time.Duration `json:"patience"`
}

const labelFile = "label.json"

func (s snapshot) describe(nodeBoot string, patience time.Duration) label {
	state, _ := os.ReadFile(s.file(wire.StateFile))
	return label{
		State: fmt.Sprintf("%x", sha256.Sum256(state)), Memory: stamp(s.file(wire.MemoryFile)), Disk: stamp(s.file(wire.DiskFile)),
		NodeBoot: nodeBoot, Patience: patience,
	}
}

// check reports whether the snapshot's files are as they were saved.
func (s snapshot) check() (stored label, whole bool) {
	data, err := os.ReadFile(s.file(labelFile))
	if err != nil || json.Unmarshal(data, &stored) != nil {
		return label{}, false
	}
	return stored, stored == s.describe(stored.NodeBoot, stored.Patience)
}

// usable also says how patient to be with clones. Firecracker exits on a snapshot that
// it cannot load, and that ends the container. So none is tried after the node has
// restarted, when its clock's rate or KVM's settings may differ.
func (s snapshot) usable() (patience time.Duration, ok bool) {
	stored, whole := s.check()
	return stored.Patience, whole && stored.NodeBoot == nodeBoot()
}

func nodeBoot() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

func (s snapshot) discard() { _ = os.Remove(s.file(labelFile)) }

// Litter returns the snapshots that are not whole, but for those that are being made.
func (*backend) Litter() (found []string) {
	dirs, _ := filepath.Glob(snapshotsDir + "/*/*")
	for _, dir := range dirs {
		lock, err := os.Open(filepath.Dir(dir))
		if err != nil {
			continue
		}
		if unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			if _, whole := snapshot(dir).check(); !whole {
				found = append(found, dir)
			}
		}
		_ = lock.Close()
	}
	return found
}

// tryLockDir takes the lock on a directory. It fails with EWOULDBLOCK if another process has it.
func tryLockDir(dir string) (*os.File, error) {
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// saveSnapshot does nothing while another machine is saving one.
func (m *machine) saveSnapshot(ctx context.Context, api *os.File, s snapshot) error {
	// The cache's lock keeps two machines from counting on the same free space. Litter looks at the shelf's.
	cache := filepath.Dir(m.shelf)
	for _, dir := range []string{cache, m.shelf} {
		lock, err := tryLockDir(dir)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil
		}
		if err != nil {
			return err
		}
		defer lock.Close()
	}
	if _, usable := s.usable(); usable {
		return nil
	}
	if err := os.RemoveAll(string(s)); err != nil {
		return err
	}
	if !trimCache(cache, maxCacheBytes-maxSnapshotBytes) {
		return fmt.Errorf("%s has no room for another within its %d GiB", cache, maxCacheBytes>>30)
	}
	if err := m.writeSnapshot(ctx, api, s); err != nil {
		return errors.Join(err, os.RemoveAll(string(s)))
	}
	return nil
}

func (m *machine) writeSnapshot(ctx context.Context, api *os.File, s snapshot) error {
	for _, name := range []string{wire.StateFile, wire.MemoryFile} {
		defer os.Remove(filepath.Join(m.root(), name))
	}
	if err := os.Mkdir(string(s), 0o755); err != nil {
		return err
	}
	if err := os.Chmod(string(s), 0o755); err != nil {
		return err
	}
	if err := m.runHelper(ctx, api, "snapshot", wire.Boot{}); err != nil {
		return err
	}
	// They are copied, so that the Firecracker which wrote them has no hold on them once it runs a workload.
	room := int64(maxSnapshotBytes)
	for _, name := range []string{wire.DiskFile, wire.StateFile, wire.MemoryFile} {
		size, err := s.store(filepath.Join(m.root(), name), room)
		if err != nil {
			return err
		}
		room -= size
	}
	data, err := json.Marshal(s.describe(nodeBoot(), m.patience))
	if err != nil {
		return err
	}
	return os.WriteFile(s.file(labelFile), data, 0o600)
}

// store copies a file of at most limit bytes into the snapshot, and to disk. It returns the size without holes.
func (s snapshot) store(from string, limit int64) (int64, error) {
	target, err := os.OpenFile(s.file(filepath.Base(from)), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return 0, err
	}
	defer target.Close()
	size, err := copySparse(target, from, limit)
	if err != nil {
		return 0, err
	}
	if err := target.Chmod(0o444); err != nil {
		return 0, err
	}
	return size, target.Sync()
}
