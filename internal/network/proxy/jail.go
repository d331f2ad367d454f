package proxy

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
)

// Namespaces has the namespaces that the proxy must be started in. It shares the gateway's network namespace.
const Namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

// nobody is the proxy's user and group.
const nobody = 65534

// allowedSyscalls has nothing that opens a file, starts a program, binds a socket or copies a descriptor.
var allowedSyscalls = []int{
	unix.SYS_READ, unix.SYS_WRITE, unix.SYS_CLOSE, unix.SYS_SPLICE, unix.SYS_PPOLL,
	unix.SYS_ACCEPT4, unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_SHUTDOWN,
	unix.SYS_GETSOCKOPT, unix.SYS_GETSOCKNAME, unix.SYS_GETPEERNAME,

	// Go's memory, poller, signals, scheduler and clocks.
	unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MADVISE, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT,
	unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK, unix.SYS_TGKILL,
	unix.SYS_RESTART_SYSCALL, unix.SYS_FUTEX, unix.SYS_NANOSLEEP, unix.SYS_SCHED_YIELD, unix.SYS_SCHED_GETAFFINITY,
	unix.SYS_CLOCK_GETTIME, unix.SYS_GETRANDOM, unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_EXIT, unix.SYS_EXIT_GROUP,
}

// enterJail leaves the process with no privileges and an empty root. The descriptors below firstOwnFD are inherited.
func enterJail(firstOwnFD int) error {
	if err := os.WriteFile("/proc/self/comm", []byte(Name), 0); err != nil {
		return err
	}
	if err := closeCgroupFiles(); err != nil {
		return err
	}

	// Any directory would do as the mount point, since the mount namespace is the proxy's own.
	const root = "/proc"
	if err := jail.MakeMountsPrivate(); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", root, "tmpfs", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "mode=555"); err != nil {
		return fmt.Errorf("mount an empty root: %w", err)
	}

	// The inherited sockets are in other network namespaces, or can send raw frames. They must stay connected or bound
	// as they are, so only the proxy's own sockets can be given an address or an option.
	ownSockets := jail.Range{Min: uint32(firstOwnFD), Max: math.MaxInt32} //nolint:gosec // It is a small number.
	confined := jail.Jail{
		Root:          root,
		User:          &jail.User{IDs: jail.IDs{UID: nobody, GID: nobody}},
		DieWithParent: true,
		Syscalls:      allowedSyscalls,
		Restricted: []jail.Restriction{
			{Syscall: unix.SYS_SOCKET, FirstArgument: jail.Range{Min: unix.AF_INET, Max: unix.AF_INET}},
			{Syscall: unix.SYS_SOCKET, FirstArgument: jail.Range{Min: unix.AF_INET6, Max: unix.AF_INET6}},
			{Syscall: unix.SYS_CONNECT, FirstArgument: ownSockets},
			{Syscall: unix.SYS_SENDTO, FirstArgument: ownSockets},
			{Syscall: unix.SYS_SETSOCKOPT, FirstArgument: ownSockets},
		},
	}
	return confined.Enter()
}

// closeCgroupFiles closes the files of the host's that Go's runtime has opened to follow the CPU quota. It never reads
// them again, because the gateway sets GOMAXPROCS for the proxy.
func closeCgroupFiles() error {
	const descriptors = "/proc/self/fd/"
	entries, err := os.ReadDir(descriptors)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		target, _ := os.Readlink(descriptors + entry.Name())
		if strings.HasPrefix(target, "/sys/fs/cgroup/") {
			fd, _ := strconv.Atoi(entry.Name())
			_ = unix.Close(fd)
		}
	}
	return nil
}
