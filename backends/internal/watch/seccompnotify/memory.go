package seccompnotify

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"
)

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
	// unreadable is set once a read has failed. The kernel may still be able to read that memory.
	unreadable bool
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
	p.unreadable = p.unreadable || len(page) == 0
	return page[min(address-start, uint64(len(page))):]
}

func (p *process) read(address uint64, size int) (data []byte) {
	for len(data) < size {
		more := p.rest(address + uint64(len(data)))
		if len(more) == 0 {
			break
		}
		data = append(data, more[:min(len(more), size-len(data))]...)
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

// maxArgBytes is how much of a command line is read.
const maxArgBytes = 512 << 10

// texts reads an argument vector, and reports whether that is all of it.
func (p *process) texts(address uint64) (list []string, whole bool) {
	if address == 0 {
		return nil, true
	}
	room := maxArgBytes
	for ; room > 0 && p.word(address) != 0; address += 8 {
		list = append(list, p.text(p.word(address), room))
		room -= len(list[len(list)-1]) + 1
	}
	return list, room > 0
}

// resolve follows a name's symlinks in the process's root.
func (p *process) resolve(base, name string) (resolved string, missing bool, err error) {
	if !path.IsAbs(name) {
		name = base + "/" + name
	}
	root := &rootView{process: p.dir}
	resolved, err = securejoin.SecureJoinVFS("/", name, root)
	return resolved, root.missing, err
}

// rootView is a process's files, in the form that securejoin asks for.
type rootView struct {
	// process is its directory in the host's /proc.
	process string
	// missing is set if a component does not exist, and the path has no link of /proc to cast doubt on that.
	missing, throughProc bool
}

// hostPath returns the path by which this process reaches the same file. The container's
// /proc/self leads nowhere for a process outside its PID namespace.
func (v *rootView) hostPath(name string) string {
	name = path.Clean(name)
	v.throughProc = v.throughProc || strings.HasPrefix(name, "/proc/")
	for _, self := range []string{"/proc/self/", "/proc/thread-self/"} {
		if rest, ok := strings.CutPrefix(name+"/", self); ok {
			return path.Join(v.process, rest)
		}
	}
	return v.process + "/root" + name
}

func (v *rootView) Lstat(name string) (fs.FileInfo, error) {
	info, err := os.Lstat(v.hostPath(name))
	v.missing = v.missing || errors.Is(err, fs.ErrNotExist) && !v.throughProc
	return info, err
}

func (v *rootView) Readlink(name string) (string, error) {
	return os.Readlink(v.hostPath(name))
}
