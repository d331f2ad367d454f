package tap

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"strconv"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// maxArgBytes is how much of a command line is read.
const maxArgBytes = 128 << 10

// describe returns the event for a call, if it is one, or else an error to fail the call with.
func (t *Tap) describe(call *notification) (e backends.Event, errno unix.Errno) {
	p := &process{pid: int(call.pid), dir: fmt.Sprint("/proc/", call.pid)}
	a := call.args
	const cwd = 1<<64 + unix.AT_FDCWD
	var dir, name, argv uint64 = cwd, a[0], a[1]
	switch call.number {
	case unix.SYS_CONNECT:
		address := p.read(a[1], int(min(a[2], unix.SizeofSockaddrInet6)))
		if e.Address = ParseAddress(address); !e.Address.IsValid() && len(address) > 0 {
			return e, 0
		}
		e.Kind = policy.EventConnect
	case unix.SYS_EXECVE:
		e.Kind = policy.EventExec
	case unix.SYS_EXECVEAT:
		e.Kind, dir, name, argv = policy.EventExec, a[0], a[1], a[2]
	case sysOpen, sysCreat:
		if call.number == sysOpen && a[1]&unix.O_ACCMODE == unix.O_RDONLY {
			return e, 0
		}
		e.Kind = policy.EventWrite
	case unix.SYS_OPENAT, unix.SYS_OPENAT2:
		flags := a[2]
		if call.number == unix.SYS_OPENAT2 {
			flags = p.word(a[2])
		}
		if flags&unix.O_ACCMODE == unix.O_RDONLY {
			return e, 0
		}
		e.Kind, dir, name = policy.EventWrite, a[0], a[1]
	default:
		return e, unix.ENOSYS // the profile's own rule, with nobody to serve it
	}
	e.Cwd, _ = os.Readlink(p.dir + "/cwd")
	if e.Kind != policy.EventConnect {
		written, base := p.text(name, unix.PathMax), e.Cwd
		if fd := int32(dir); fd != unix.AT_FDCWD && !path.IsAbs(written) { //nolint:gosec // The kernel takes the low half too.
			base, _ = os.Readlink(fmt.Sprint(p.dir, "/fd/", fd))
		}
		var missing bool
		e.File = Absolute(base, written)
		// A search of PATH is no event. It is failed here, so that no thread can swap in another path once this one is judged.
		if e.Resolved, missing = p.resolve(base, written); missing && e.Kind == policy.EventExec && path.IsAbs(written) {
			return backends.Event{}, unix.ENOENT
		}
	}
	if e.Kind == policy.EventExec {
		e.Args = p.texts(argv)
	}
	t.identify(p, &e)
	return e, 0
}

// Absolute returns the path that a name means in a folder, going by its text.
func Absolute(dir, name string) string {
	if path.IsAbs(name) {
		dir = "/"
	}
	return path.Join(dir, name)
}

// ParseAddress reads a socket address. The result is not valid unless that is for IP.
func ParseAddress(raw []byte) netip.AddrPort {
	var address netip.Addr
	switch {
	case len(raw) >= 8 && binary.NativeEndian.Uint16(raw) == unix.AF_INET:
		address = netip.AddrFrom4([4]byte(raw[4:]))
	case len(raw) >= 24 && binary.NativeEndian.Uint16(raw) == unix.AF_INET6:
		address = netip.AddrFrom16([16]byte(raw[8:])).Unmap()
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(raw[2:]))
}

func (t *Tap) identify(p *process, e *backends.Event) {
	own := readStatus(p.dir)
	e.Pid, e.UID = own.inner, own.uid
	if parent := readStatus(fmt.Sprint("/proc/", own.parent)); parent.nested == own.nested {
		e.Parent = parent.inner
	}
	for _, m := range t.idMap {
		if own.uid >= m.HostID && own.uid-m.HostID < m.Size {
			e.UID = own.uid - m.HostID + m.ContainerID
		}
	}
}

type status struct {
	// inner is the PID in the container, and nested whether that has a PID namespace.
	inner, parent int
	nested        bool
	uid           uint32
}

func readStatus(dir string) (s status) {
	fd, err := unix.Open(dir+"/status", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return s
	}
	defer unix.Close(fd)
	var text [2048]byte
	n, _ := unix.Read(fd, text[:])
	fields := func(key string) []string {
		_, rest, _ := bytes.Cut(text[:max(n, 0)], []byte("\n"+key+":"))
		line, _, _ := bytes.Cut(rest, []byte("\n"))
		return append(strings.Fields(string(line)), "")
	}
	s.parent, _ = strconv.Atoi(fields("PPid")[0])
	uid, _ := strconv.ParseUint(fields("Uid")[0], 10, 32)
	pids := fields("NStgid")
	if s.uid, s.nested = uint32(uid), len(pids) > 2; s.nested {
		pids = pids[1:]
	}
	s.inner, _ = strconv.Atoi(pids[0])
	return s
}

// process is a thread that waits in a call.
type process struct {
	pid int
	dir string
	// pages are the parts of its memory that have been read.
	pages map[uint64][]byte
}

const pageSize = 4096

// rest returns the memory from an address to the end of its page, or nothing.
func (p *process) rest(address uint64) []byte {
	start := address &^ (pageSize - 1)
	page, known := p.pages[start]
	if !known {
		page = make([]byte, pageSize)
		n, _ := unix.ProcessVMReadv(p.pid, []unix.Iovec{{Base: &page[0], Len: pageSize}}, []unix.RemoteIovec{{Base: uintptr(start), Len: pageSize}}, 0)
		if page = page[:max(n, 0)]; p.pages == nil || len(p.pages) > 64 {
			p.pages = map[uint64][]byte{}
		}
		p.pages[start] = page
	}
	return page[min(address-start, uint64(len(page))):]
}

func (p *process) read(address uint64, size int) (data []byte) {
	for more := p.rest(address); len(more) > 0 && len(data) < size; more = p.rest(address + uint64(len(data))) {
		if data = append(data, more[:min(len(more), size-len(data))]...); len(data) == size {
			break
		}
	}
	return data
}

func (p *process) word(address uint64) uint64 {
	return binary.NativeEndian.Uint64(append(p.read(address, 8), make([]byte, 8)...))
}

func (p *process) text(address uint64, limit int) string {
	var text []byte
	for len(text) < limit {
		more, _, ended := bytes.Cut(p.rest(address+uint64(len(text))), []byte{0})
		if text = append(text, more...); ended || len(more) == 0 {
			break
		}
	}
	return string(text)
}

func (p *process) texts(address uint64) (list []string) {
	for room := maxArgBytes; room > 0 && p.word(address) != 0; address += 8 {
		list = append(list, p.text(p.word(address), room))
		room -= len(list[len(list)-1]) + 8
	}
	return list
}

// resolve follows a name's symlinks in the process's root.
func (p *process) resolve(base, name string) (resolved string, missing bool) {
	if !path.IsAbs(name) {
		name = base + "/" + name
	}
	root := &rootView{root: p.dir + "/root"}
	resolved, err := securejoin.SecureJoinVFS("/", name, root)
	if err != nil {
		return "", false
	}
	return resolved, root.missing
}

// rootView is a process's files, in the form that securejoin asks for.
type rootView struct {
	root    string
	missing bool
}

var errMagic = errors.New("a link in procfs means something else to each process")

func (v *rootView) Lstat(name string) (fs.FileInfo, error) {
	if strings.HasPrefix(path.Clean(name), "/proc/") {
		return nil, errMagic
	}
	info, err := os.Lstat(v.root + path.Clean(name))
	v.missing = v.missing || errors.Is(err, fs.ErrNotExist)
	return info, err
}

func (v *rootView) Readlink(name string) (string, error) {
	return os.Readlink(v.root + path.Clean(name))
}
