package launcher

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/codecache"
	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
)

// A cache entry is a directory with one file, whose name is its checksum. wasmtime does not notice damaged machine code.

// addCode mounts the component's machine code at protocol.Code. It compiles the component unless the cache has it.
// host is the start of bulkhead-component's command line.
func addCode(config *protocol.Config, dir engineDir, component *os.File, host []string) error {
	cache := codecache.Cache{Dir: config.Cache}
	target, err := describeTarget(config.Engine)
	if err != nil {
		return err
	}
	info, err := component.Stat()
	if err != nil {
		return err
	}
	key, err := cacheKey(target, io.NewSectionReader(component, 0, info.Size()))
	if err != nil {
		return err
	}
	if bindEntry(dir, filepath.Join(cache.Dir, key)) == nil {
		cache.MarkUsed(key)
		return nil
	}

	// The shim is about to lower the memory limit to the container's own.
	defer debug.FreeOSMemory()
	fresh := filepath.Join(config.Files.Scratch, "fresh")
	key, err = compileInto(fresh, config, component, target, host)
	if err != nil {
		return err
	}
	if cache.Store(key, os.DirFS(fresh)) == nil && bindEntry(dir, filepath.Join(cache.Dir, key)) == nil {
		// The copy on the tmpfs, and pages that are yet to be written, would count against that limit.
		return errors.Join(os.RemoveAll(fresh), syncFile(dir.hostPath(protocol.Code)))
	}
	// The code is too large for the cache, or the disk is full.
	return bindEntry(dir, fresh)
}

// compileInto creates a cache entry at path, and returns its key.
func compileInto(path string, config *protocol.Config, component *os.File, target string, host []string) (string, error) {
	// Another container may be writing to the file, so the key must be of the very bytes that are compiled.
	binary, err := rootfs.ReadProgram(component)
	if err != nil {
		return "", err
	}
	key, err := cacheKey(target, bytes.NewReader(binary))
	if err != nil {
		return "", err
	}

	if err := os.Mkdir(path, 0o755); err != nil {
		return "", err
	}
	code, err := os.OpenFile(filepath.Join(path, "draft"), os.O_WRONLY|os.O_CREATE, 0o444)
	if err != nil {
		return "", err
	}
	defer code.Close()
	checksum := newChecksum()
	if err := compile(config, host, binary, io.MultiWriter(code, checksum)); err != nil {
		return "", err
	}
	return key, os.Rename(code.Name(), filepath.Join(path, hex.EncodeToString(checksum.Sum(nil))))
}

func newChecksum() hash.Hash { return crc32.New(crc32.MakeTable(crc32.Castagnoli)) }

var errDamaged = errors.New("the compiled component is damaged")

// bindEntry mounts an entry's code at protocol.Code, if it is intact.
func bindEntry(dir engineDir, entry string) error {
	files, err := os.ReadDir(entry)
	if err != nil {
		return err
	}
	if len(files) != 1 {
		return errDamaged
	}

	// The file is checked through its mount, since another shim can replace the entry at any time.
	mounted := dir.hostPath(protocol.Code)
	err = dir.bind(filepath.Join(entry, files[0].Name()), protocol.Code)
	if err == nil {
		err = verify(mounted, files[0].Name())
	}
	if err != nil {
		_ = unix.Unmount(mounted, unix.MNT_DETACH)
		_ = os.Remove(mounted)
	}
	return err
}

func verify(path, wantChecksum string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	checksum := newChecksum()
	if _, err := io.Copy(checksum, file); err != nil {
		return err
	}
	if hex.EncodeToString(checksum.Sum(nil)) != wantChecksum {
		return errDamaged
	}
	return nil
}

func syncFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

// cacheKey covers the component and what it is compiled for. So a component that exploits the compiler can poison only
// its own entry.
func cacheKey(target string, component io.Reader) (string, error) {
	digest := sha256.New()
	fmt.Fprintf(digest, "%q", target)
	if _, err := io.Copy(digest, component); err != nil {
		return "", err
	}
	return hex.EncodeToString(digest.Sum(nil)), nil
}

// describeTarget returns a text that changes with the engine and with the CPU's features. The library is known by its inode,
// because hashing it would take longer than all the rest of a start.
func describeTarget(library string) (string, error) {
	var stat unix.Stat_t
	if err := unix.Stat(library, &stat); err != nil {
		return "", fmt.Errorf("stat %s: %w", library, err)
	}
	cpuinfo, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return "", err
	}
	defer cpuinfo.Close()

	lines := bufio.NewScanner(cpuinfo)
	for lines.Scan() {
		// The first name is that of x86-64, and the second that of arm64.
		if line := lines.Text(); strings.HasPrefix(line, "flags") || strings.HasPrefix(line, "Features") {
			return fmt.Sprintf("%d %d %d %s", stat.Ino, stat.Size, stat.Ctim.Nano(), line), nil
		}
	}
	return "", errors.New("/proc/cpuinfo does not list the CPU's features")
}
