package seccompnotify

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// describe returns the event for a call, if it is one, or else an error to fail the call with.
func describe(call *notification) (backends.Event, unix.Errno) {
	p := &process{pid: int(call.pid), dir: fmt.Sprint("/proc/", call.pid)}
	event, errno := p.describe(call.number, call.args)
	if p.unreadable {
		// The call must not go on with arguments that nobody has seen, such as those in memfd_secret memory.
		return backends.Event{}, unix.EFAULT
	}
	if event.Kind != "" {
		p.identify(&event)
	}
	return event, errno
}

// atCwd is AT_FDCWD as a register holds it.
const atCwd = 1<<64 + unix.AT_FDCWD

func (p *process) describe(number int32, a [6]uint64) (backends.Event, unix.Errno) {
	switch number {
	case unix.SYS_CONNECT:
		return p.describeConnect(a[1], a[2]), 0
	case unix.SYS_SENDTO, unix.SYS_SENDMMSG:
		return backends.Event{}, refuseFastOpen(a[3])
	case unix.SYS_SENDMSG:
		return backends.Event{}, refuseFastOpen(a[2])
	case unix.SYS_EXECVE:
		return p.describeExec(atCwd, a[0], a[1])
	case unix.SYS_EXECVEAT:
		return p.describeExec(a[0], a[1], a[2])
	case syscallarg.SysOpen:
		return p.describeOpen(atCwd, a[0], a[1]), 0
	case syscallarg.SysCreat, unix.SYS_TRUNCATE:
		return p.describeOpen(atCwd, a[0], unix.O_TRUNC), 0
	case unix.SYS_OPENAT:
		return p.describeOpen(a[0], a[1], a[2]), 0
	case unix.SYS_OPENAT2:
		return p.describeOpen2(a[0], a[1], a[2]), 0
	}
	return backends.Event{}, unix.ENOSYS
}

// refuseFastOpen answers as a kernel does that has TCP Fast Open turned off, so a client falls back to connect.
func refuseFastOpen(flags uint64) unix.Errno {
	if flags&unix.MSG_FASTOPEN != 0 {
		return unix.EOPNOTSUPP
	}
	return 0
}

func (p *process) describeConnect(address, length uint64) backends.Event {
	// The kernel takes the low half of the length.
	size := min(uint32(length), unix.SizeofSockaddrInet6) //nolint:gosec // That is the intent.
	to := syscallarg.ParseAddress(p.read(address, int(size)))
	if !to.IsValid() {
		return backends.Event{}
	}
	return backends.Event{Kind: policy.EventConnect, Address: to}
}

func (p *process) describeOpen(dirfd, name, flags uint64) backends.Event {
	if !syscallarg.Modifies(flags) {
		return backends.Event{}
	}
	event, _ := p.describeFile(policy.EventWrite, dirfd, p.text(name, unix.PathMax))
	return event
}

// describeOpen2 takes the address of a struct open_how.
func (p *process) describeOpen2(dirfd, name, how uint64) backends.Event {
	flags, resolve := p.word(how), p.word(how+16)
	if !syscallarg.Modifies(flags) {
		return backends.Event{}
	}
	written := p.text(name, unix.PathMax)
	if resolve&unix.RESOLVE_IN_ROOT != 0 {
		written = "." + path.Clean("/"+written)
	}
	event, _ := p.describeFile(policy.EventWrite, dirfd, written)
	return event
}

func (p *process) describeExec(dirfd, name, argv uint64) (backends.Event, unix.Errno) {
	written := p.text(name, unix.PathMax)
	event, missing := p.describeFile(policy.EventExec, dirfd, written)
	if missing && path.IsAbs(written) {
		// A search of PATH is no event. It is failed here, so that no thread can swap in another path once this one is judged.
		return backends.Event{}, unix.ENOENT
	}
	args, whole := p.texts(argv)
	event.Args, event.ArgsUnknown = args, !whole
	return event, 0
}

func (p *process) describeFile(kind string, dirfd uint64, written string) (event backends.Event, missing bool) {
	cwd, baseErr := os.Readlink(p.dir + "/cwd")
	base := cwd
	if fd := int32(dirfd); fd != unix.AT_FDCWD { //nolint:gosec // The kernel takes the low half too.
		base, baseErr = os.Readlink(fmt.Sprint(p.dir, "/fd/", fd))
	}
	resolved, missing, err := p.resolve(base, written)
	event = backends.Event{Kind: kind, Cwd: cwd, File: syscallarg.Absolute(base, written), Resolved: resolved}
	// A workload can reach a path of over PATH_MAX bytes one directory at a time.
	event.FileUnknown = errors.Is(err, unix.ENAMETOOLONG) && len(path.Base(written)) <= unix.NAME_MAX ||
		errors.Is(baseErr, unix.ENAMETOOLONG) && !path.IsAbs(written)
	return event, missing
}

func (p *process) identify(event *backends.Event) {
	own := readStatus(p.dir)
	event.Pid, event.UID = own.inner, own.uid
	if parent := readStatus(fmt.Sprint("/proc/", own.parent)); parent.nested == own.nested {
		event.Parent = parent.inner
	}
}
