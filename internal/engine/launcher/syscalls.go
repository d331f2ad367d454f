package launcher

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
)

// engineSyscalls are allowed with any arguments. None creates a process, a socket, a namespace, a mount or a device.
var engineSyscalls = []int{
	// Files.
	unix.SYS_READ, unix.SYS_READV, unix.SYS_PREAD64, unix.SYS_PREADV, unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_PWRITE64,
	unix.SYS_PWRITEV, unix.SYS_LSEEK, unix.SYS_OPENAT, unix.SYS_OPENAT2, unix.SYS_CLOSE, unix.SYS_DUP, unix.SYS_DUP3,
	unix.SYS_FCNTL, unix.SYS_FLOCK, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_STATX, unix.SYS_STATFS, unix.SYS_FSTATFS,
	unix.SYS_FACCESSAT, unix.SYS_FACCESSAT2, unix.SYS_GETDENTS64, unix.SYS_READLINKAT, unix.SYS_GETCWD, unix.SYS_CHDIR,
	unix.SYS_FCHDIR, unix.SYS_MKDIRAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_LINKAT,
	unix.SYS_SYMLINKAT, unix.SYS_UTIMENSAT, unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FCHOWN, unix.SYS_FCHOWNAT,
	unix.SYS_TRUNCATE, unix.SYS_FTRUNCATE, unix.SYS_FSYNC, unix.SYS_FDATASYNC, unix.SYS_FADVISE64, unix.SYS_UMASK,
	unix.SYS_COPY_FILE_RANGE, unix.SYS_SENDFILE, unix.SYS_INOTIFY_INIT1, unix.SYS_INOTIFY_ADD_WATCH, unix.SYS_INOTIFY_RM_WATCH,

	// Memory.
	unix.SYS_BRK, unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MPROTECT, unix.SYS_MREMAP, unix.SYS_MADVISE, unix.SYS_MEMBARRIER,
	unix.SYS_PKEY_ALLOC, unix.SYS_PKEY_FREE, unix.SYS_PKEY_MPROTECT,

	// Event loops. They wake themselves through a pipe or a socket pair.
	unix.SYS_PPOLL, unix.SYS_PSELECT6, unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT, unix.SYS_EVENTFD2,
	unix.SYS_PIPE2, unix.SYS_SENDTO, unix.SYS_RECVFROM,

	// Threads, signals and clocks. The PID namespace has no other process to signal.
	unix.SYS_FUTEX, unix.SYS_SET_ROBUST_LIST, unix.SYS_SET_TID_ADDRESS, unix.SYS_RSEQ, unix.SYS_SCHED_YIELD,
	unix.SYS_SCHED_GETAFFINITY, unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK,
	unix.SYS_KILL, unix.SYS_TGKILL, unix.SYS_RESTART_SYSCALL, unix.SYS_NANOSLEEP, unix.SYS_CLOCK_NANOSLEEP,
	unix.SYS_CLOCK_GETTIME, unix.SYS_CLOCK_GETRES, unix.SYS_GETTIMEOFDAY, unix.SYS_EXIT, unix.SYS_EXIT_GROUP,

	// What a process may know about itself.
	unix.SYS_GETRANDOM, unix.SYS_GETPID, unix.SYS_GETPPID, unix.SYS_GETTID, unix.SYS_GETUID, unix.SYS_GETEUID, unix.SYS_GETGID,
	unix.SYS_GETEGID, unix.SYS_GETGROUPS, unix.SYS_GETRUSAGE, unix.SYS_GETPRIORITY, unix.SYS_PRLIMIT64, unix.SYS_SYSINFO,
	unix.SYS_UNAME, unix.SYS_SCHED_GETPARAM, unix.SYS_SCHED_GETSCHEDULER,

	// The launcher executes the engine. Every other file in the jail is on a noexec mount.
	unix.SYS_EXECVE,
}

// socketSyscalls are added for a container that has a network.
var socketSyscalls = []int{
	unix.SYS_CONNECT, unix.SYS_BIND, unix.SYS_LISTEN, unix.SYS_ACCEPT4, unix.SYS_SHUTDOWN, unix.SYS_GETSOCKNAME,
	unix.SYS_GETPEERNAME, unix.SYS_GETSOCKOPT, unix.SYS_SETSOCKOPT, unix.SYS_SENDMSG, unix.SYS_RECVMSG, unix.SYS_SENDMMSG,
}

// ioctls read and set a terminal's modes and read its size, and make a descriptor non-blocking.
var ioctls = []uint32{
	unix.TCGETS, unix.TCSETS, unix.TCSETSW, unix.TCSETSF, unix.TCGETS2, unix.TCSETS2, unix.TCSETSW2, unix.TCSETSF2,
	unix.TIOCGWINSZ, fionread, fionbio,
}

// These have the same numbers on x86-64 and arm64.
const (
	fionread = 0x541b
	fionbio  = 0x5421
)

// allowedSyscalls returns what the seccomp filter allows.
func allowedSyscalls(network bool) ([]int, []jail.Restriction) {
	only := func(value uint32) jail.Range { return jail.Range{Min: value, Max: value} }
	ofType := func(socketType uint32) jail.Argument {
		return jail.Argument{Index: 1, Value: socketType, Ignore: unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK}
	}

	allowed := slices.Concat(engineSyscalls, archSyscalls)
	restricted := []jail.Restriction{
		{Syscall: unix.SYS_PRCTL, FirstArgument: jail.Range{Min: unix.PR_SET_NAME, Max: unix.PR_GET_NAME}},
		// A pair of datagram sockets could send to any Unix socket in a mounted directory.
		{Syscall: unix.SYS_SOCKETPAIR, FirstArgument: only(unix.AF_UNIX), Others: []jail.Argument{ofType(unix.SOCK_STREAM)}},
	}
	for _, request := range ioctls {
		restricted = append(restricted, jail.Restriction{
			Syscall:       unix.SYS_IOCTL,
			FirstArgument: jail.Range{Max: math.MaxInt32},
			Others:        []jail.Argument{{Index: 1, Value: request}},
		})
	}
	if !network {
		return allowed, restricted
	}

	for _, family := range []uint32{unix.AF_INET, unix.AF_INET6} {
		for _, kind := range []struct{ socketType, protocol uint32 }{
			{unix.SOCK_STREAM, 0}, {unix.SOCK_STREAM, unix.IPPROTO_TCP},
			{unix.SOCK_DGRAM, 0}, {unix.SOCK_DGRAM, unix.IPPROTO_UDP},
		} {
			restricted = append(restricted, jail.Restriction{
				Syscall:       unix.SYS_SOCKET,
				FirstArgument: only(family),
				Others:        []jail.Argument{ofType(kind.socketType), {Index: 2, Value: kind.protocol}},
			})
		}
	}
	return append(allowed, socketSyscalls...), restricted
}
