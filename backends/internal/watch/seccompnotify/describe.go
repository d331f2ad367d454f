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

const (
	// atFDCWD is AT_FDCWD as a 64-bit register holds it.
	atFDCWD = 1<<64 + unix.AT_FDCWD
	// openHowResolveOffset is the offset of resolve in struct open_how, which starts with flags.
	openHowResolveOffset = 16
)

// thread is a thread of the workload that is blocked in a system call.
type thread struct {
	// procDir is its directory in the host's /proc.
	procDir string
	memory  memory
}

// describe returns the event for a system call, which has no Kind if the call is not one. If the errno is not 0, the
// call must fail with it.
func describe(call *notification) (backends.Event, unix.Errno) {
	pid := int(call.pid)
	t := &thread{procDir: procDir(pid), memory: memory{pid: pid}}

	event, errno := t.describeSyscall(call.number, call.args)
	if t.memory.unreadable {
		// The call must not run with arguments that the shim has not seen, such as those in memfd_secret(2) memory.
		return backends.Event{}, unix.EFAULT
	}
	if event.Kind != "" {
		t.setIdentity(&event)
	}
	return event, errno
}

func (t *thread) describeSyscall(number int32, args [6]uint64) (backends.Event, unix.Errno) {
	switch number {
	case unix.SYS_CONNECT:
		return t.describeConnect(args[1], args[2]), 0
	case unix.SYS_SENDTO, unix.SYS_SENDMMSG:
		return backends.Event{}, refuseFastOpen(args[3])
	case unix.SYS_SENDMSG:
		return backends.Event{}, refuseFastOpen(args[2])
	case unix.SYS_EXECVE:
		return t.describeExec(atFDCWD, args[0], args[1])
	case unix.SYS_EXECVEAT:
		return t.describeExec(args[0], args[1], args[2])
	case syscallarg.SysOpen:
		return t.describeOpen(atFDCWD, args[0], args[1]), 0
	case syscallarg.SysCreat, unix.SYS_TRUNCATE:
		return t.describeOpen(atFDCWD, args[0], unix.O_TRUNC), 0
	case unix.SYS_OPENAT:
		return t.describeOpen(args[0], args[1], args[2]), 0
	case unix.SYS_OPENAT2:
		return t.describeOpenat2(args[0], args[1], args[2]), 0
	}
	return backends.Event{}, unix.ENOSYS
}

// refuseFastOpen answers as a kernel with TCP Fast Open turned off does, so that a client falls back to connect(2).
func refuseFastOpen(flags uint64) unix.Errno {
	if flags&unix.MSG_FASTOPEN != 0 {
		return unix.EOPNOTSUPP
	}
	return 0
}

func (t *thread) describeConnect(sockaddrPtr, length uint64) backends.Event {
	size := min(uint32(length), unix.SizeofSockaddrInet6) //nolint:gosec // The kernel also uses only the low 32 bits.
	address := syscallarg.ParseAddress(t.memory.readBytes(sockaddrPtr, int(size)))
	if !address.IsValid() {
		return backends.Event{}
	}
	return backends.Event{Kind: policy.EventConnect, Address: address}
}

func (t *thread) describeOpen(dirfd, namePtr, flags uint64) backends.Event {
	if !syscallarg.Modifies(flags) {
		return backends.Event{}
	}
	name := t.memory.readString(namePtr, unix.PathMax)
	event, _ := t.describeFile(policy.EventWrite, dirfd, name)
	return event
}

func (t *thread) describeOpenat2(dirfd, namePtr, howPtr uint64) backends.Event {
	flags := t.memory.readUint64(howPtr)
	resolve := t.memory.readUint64(howPtr + openHowResolveOffset)
	if !syscallarg.Modifies(flags) {
		return backends.Event{}
	}

	name := t.memory.readString(namePtr, unix.PathMax)
	if resolve&unix.RESOLVE_IN_ROOT != 0 {
		// The kernel treats dirfd as the root, so even an absolute name is relative to it.
		name = "." + path.Clean("/"+name)
	}
	event, _ := t.describeFile(policy.EventWrite, dirfd, name)
	return event
}

func (t *thread) describeExec(dirfd, namePtr, argvPtr uint64) (backends.Event, unix.Errno) {
	name := t.memory.readString(namePtr, unix.PathMax)
	event, missing := t.describeFile(policy.EventExec, dirfd, name)
	if missing && path.IsAbs(name) {
		// A miss in a search of PATH is not an event. The call is failed here and not left to the kernel, so that
		// another thread cannot replace the path after it has been checked.
		return backends.Event{}, unix.ENOENT
	}

	args, complete := t.memory.readArgv(argvPtr)
	event.Args = args
	event.ArgsUnknown = !complete
	return event, 0
}

// describeFile returns the event for a path that is relative to dirfd, and whether that path is known not to exist.
func (t *thread) describeFile(kind string, dirfd uint64, name string) (event backends.Event, missing bool) {
	cwd, dirErr := os.Readlink(t.procDir + "/cwd")
	dir := cwd
	if fd := int32(dirfd); fd != unix.AT_FDCWD { //nolint:gosec // The kernel also uses only the low 32 bits.
		dir, dirErr = os.Readlink(fmt.Sprint(t.procDir, "/fd/", fd))
	}
	resolved, missing, resolveErr := t.resolve(dir, name)

	// By changing one directory at a time, a workload can reach a path of more than PATH_MAX bytes, which the shim
	// cannot follow. A last component that is too long is different, because the kernel refuses that too.
	pathTooLong := errors.Is(resolveErr, unix.ENAMETOOLONG) && len(path.Base(name)) <= unix.NAME_MAX
	dirTooLong := errors.Is(dirErr, unix.ENAMETOOLONG) && !path.IsAbs(name)

	return backends.Event{
		Kind:        kind,
		Cwd:         cwd,
		File:        syscallarg.Absolute(dir, name),
		Resolved:    resolved,
		FileUnknown: pathTooLong || dirTooLong,
	}, missing
}

// setIdentity sets the event's PID, UID and parent. The parent stays 0 if it is outside the container's PID namespace.
func (t *thread) setIdentity(event *backends.Event) {
	own := readStatus(t.procDir)
	event.Pid = own.innerPid
	event.UID = own.uid

	parent := readStatus(procDir(own.hostParentPid))
	if parent.inPidNamespace == own.inPidNamespace {
		event.Parent = parent.innerPid
	}
}
