package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

var processProbes = map[string]probe{
	"process/pipeline": func() string { return output(sh("echo b a | tr ' ' '\n' | sort; exit 3")) },
	"process/orphan": func() string {
		check(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
		defer func() { check(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)) }()
		pid := must(strconv.Atoi(strings.TrimSpace(string(must(sh("sleep 1000 >&- 2>&- & echo $!").Output())))))
		check(unix.Kill(pid, unix.SIGKILL))
		return waitFor(pid, 0).Signal().String()
	},
	"process/pidfd": func() string {
		cmd := sleeper()
		defer stop(cmd)
		pidfd := must(unix.PidfdOpen(cmd.Process.Pid, 0))
		defer unix.Close(pidfd)
		check(unix.PidfdSendSignal(pidfd, unix.SIGTERM, nil, 0))
		return outcome(cmd.Wait())
	},
	"process/ptrace": func() string {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		cmd := sh("exit 5")
		cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
		check(cmd.Start())
		stopped := waitFor(cmd.Process.Pid, 0).StopSignal()
		check(unix.PtraceDetach(cmd.Process.Pid))
		return stopped.String() + " " + outcome(cmd.Wait())
	},
	"process/nice": func() string {
		cmd := sleeper()
		defer stop(cmd)
		check(unix.Setpriority(unix.PRIO_PROCESS, cmd.Process.Pid, 19))
		return fmt.Sprint(must(unix.Getpriority(unix.PRIO_PROCESS, cmd.Process.Pid)))
	},
	"process/seccomp-filter": func() string { return output(child("seccomp")) },
	"process/user-namespace": func() string {
		cmd := sh("true")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER}
		return outcome(cmd.Run())
	},
	"process/chroot":   func() string { return output(child("chroot")) },
	"process/mount":    func() string { return outcome(unix.Mount("tmpfs", ".", "tmpfs", 0, "")) },
	"process/hostname": func() string { return must(os.Hostname()) + " " + outcome(unix.Sethostname([]byte("other"))) },
	"process/kernel-name": func() string {
		var name unix.Utsname
		check(unix.Uname(&name))
		return fmt.Sprintln(unix.ByteSliceToString(name.Sysname[:]), unix.ByteSliceToString(name.Machine[:]))
	},
	"ipc/eventfd-epoll": func() string {
		event, poller := must(unix.Eventfd(1, unix.EFD_CLOEXEC)), must(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
		defer unix.Close(event)
		defer unix.Close(poller)
		check(unix.EpollCtl(poller, unix.EPOLL_CTL_ADD, event, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}))
		ready := func() (int, error) { return unix.EpollWait(poller, make([]unix.EpollEvent, 1), 0) }
		return fmt.Sprintln(must(retry(ready)), must(retry(ready)))
	},
	"ipc/timerfd": func() string {
		timer := must(unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC))
		defer unix.Close(timer)
		check(unix.TimerfdSettime(timer, 0, &unix.ItimerSpec{Value: unix.Timespec{Nsec: 1000}}, nil))
		return strconv.Quote(receive(timer))
	},
	"ipc/memfd": func() string {
		memfd := must(unix.MemfdCreate("probe", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC))
		defer unix.Close(memfd)
		must(unix.FcntlInt(uintptr(memfd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE))
		return outcomeOf(unix.Write(memfd, []byte("sealed")))
	},
	"ipc/sysv-shm": func() string {
		id := must(unix.SysvShmGet(unix.IPC_PRIVATE, 4096, 0o600))
		first, second := must(unix.SysvShmAttach(id, 0, 0)), must(unix.SysvShmAttach(id, 0, 0))
		must(unix.SysvShmCtl(id, unix.IPC_RMID, nil))
		return string(second[:copy(first, "shared")])
	},
	"ipc/posix-shm": func() string { return output(asUser(sh("echo shared >/dev/shm/user; cat /dev/shm/user"))) },
	"ipc/pipe-size": func() string {
		var ends [2]int
		check(unix.Pipe2(ends[:], unix.O_CLOEXEC))
		defer unix.Close(ends[0])
		defer unix.Close(ends[1])
		return fmt.Sprint(must(unix.FcntlInt(uintptr(ends[1]), unix.F_SETPIPE_SZ, 1<<18)))
	},
	"rootfs/move-from-tmp": func() string {
		write("/tmp/moved", "")
		return outcome(unix.Rename("/tmp/moved", "/moved"))
	},
	"rootfs/edit-image-file": func() string { return output(sh("echo '# more' >>/etc/group; tail -n 2 /etc/group")) },
	"rootfs/edit-hosts":      func() string { return output(sh("echo '192.0.2.9 more' >>/etc/hosts; cat /etc/hosts")) },
	"rootfs/devices": func() string {
		return output(sh("cd /dev; stat -Lc '%n %F %a %t:%T' null zero full random urandom tty ptmx"))
	},
	"rootfs/dev-full": func() string { return outcome(os.WriteFile("/dev/full", []byte("text"), 0)) },
	"rootfs/mknod": func() string {
		check(unix.Mknod("null", unix.S_IFCHR|0o666, int(unix.Mkdev(1, 3))))
		return fmt.Sprintf("%o", stat("null").Mode&unix.S_IFMT)
	},
}

func loadFilter(filter []unix.SockFilter) error {
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]} //nolint:gosec // The filter is short.
	//nolint:gosec // x/sys/unix has no wrapper for seccomp(2).
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return errno
	}
	return nil
}
