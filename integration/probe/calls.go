package main

import (
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A timer's signal goes to the main thread, so that is where the calls are made. Only an init function can lock the
// main goroutine to that thread.
func init() { runtime.LockOSThread() }

// call makes one system call in an unusual way.
func call(name, target string) error {
	calls := map[string]func(string) error{
		"open-trunc":  func(file string) error { return openAndClose(file, unix.O_RDONLY|unix.O_TRUNC) },
		"open-create": func(file string) error { return openAndClose(file, unix.O_RDONLY|unix.O_CREAT) },
		"truncate":    func(file string) error { return unix.Truncate(file, 0) },
		"openat2":     openat2,
		"write-only":  openWithUnreadableName,
		"fast-open":   fastOpen,
		"traced":      runTraced,
		"signals":     func(times string) error { return underSignals(number(times)) },
		"deep-opens":  func(seconds string) error { return repeat(number(seconds), deepOpen()) },
		"bad-execs":   func(seconds string) error { return repeat(number(seconds), badExec) },
	}
	return calls[name](target)
}

func number(text string) int {
	n, _ := strconv.Atoi(text)
	return n
}

func openAndClose(file string, flags int) error {
	fd, err := unix.Open(file, flags, 0o644)
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

func openat2(file string) error {
	fd, err := unix.Openat2(unix.AT_FDCWD, file, &unix.OpenHow{Flags: unix.O_WRONLY})
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

// openWithUnreadableName puts the path in a page without PROT_READ. The kernel can read it, but process_vm_readv(2)
// cannot.
func openWithUnreadableName(file string) error {
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_WRITE, unix.MAP_ANONYMOUS|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	copy(page, file)
	cwd := unix.AT_FDCWD
	//nolint:gosec // The page is mapped.
	_, _, errno := unix.Syscall(unix.SYS_OPENAT, uintptr(cwd), uintptr(unsafe.Pointer(&page[0])), unix.O_WRONLY)
	if errno != 0 {
		return errno
	}
	return nil
}

func socketAddress(target string) unix.Sockaddr {
	to := netip.MustParseAddrPort(target)
	return &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
}

// fastOpen connects to a listener of its own, with TCP Fast Open, which calls sendto(2) and never connect(2).
func fastOpen(target string) error {
	server, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	if err := unix.Bind(server, socketAddress(target)); err != nil {
		return err
	}
	if err := unix.Listen(server, 1); err != nil {
		return err
	}
	client, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	return unix.Sendto(client, []byte(greeting), unix.MSG_FASTOPEN|unix.MSG_NOSIGNAL, socketAddress(target))
}

// runTraced runs the probe again with arguments, under ptrace(2), and continues every call for which
// seccomp returns SECCOMP_RET_TRACE.
func runTraced(arguments string) error {
	attributes := &os.ProcAttr{Files: []*os.File{nil, os.Stdout, os.Stderr}, Sys: &unix.SysProcAttr{Ptrace: true}}
	child, err := os.StartProcess(os.Args[0], append(os.Args[:1:1], strings.Fields(arguments)...), attributes)
	if err != nil {
		return err
	}
	for {
		var status unix.WaitStatus
		if _, err := unix.Wait4(child.Pid, &status, 0, nil); err != nil {
			return err
		}
		if !status.Stopped() {
			os.Exit(status.ExitStatus())
		}
		if err := unix.PtraceSetOptions(child.Pid, unix.PTRACE_O_TRACESECCOMP); err != nil {
			return err
		}
		if err := unix.PtraceCont(child.Pid, 0); err != nil {
			return err
		}
	}
}

// sigaction is the kernel's struct on x86-64 and arm64.
type sigaction struct{ handler, flags, restorer, mask uint64 }

// clearSARestart takes SA_RESTART off the Go runtime's handler for a signal.
func clearSARestart(sig unix.Signal) error {
	const saRestart, maskSize = 0x10000000, 8
	var action sigaction
	//nolint:gosec // It is the kernel's layout.
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION,
		uintptr(sig), 0, uintptr(unsafe.Pointer(&action)), maskSize, 0, 0)
	if errno != 0 {
		return errno
	}
	action.flags &^= saRestart
	//nolint:gosec // It is the kernel's layout.
	_, _, errno = unix.RawSyscall6(unix.SYS_RT_SIGACTION,
		uintptr(sig), uintptr(unsafe.Pointer(&action)), 0, maskSize, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// underSignals repeats an open and a connect while SIGALRM arrives every millisecond, and prints a count of each result.
func underSignals(times int) error {
	alarms := make(chan os.Signal, 1)
	signal.Notify(alarms, unix.SIGALRM)
	if err := clearSARestart(unix.SIGALRM); err != nil {
		return err
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	tick := unix.NsecToTimeval(int64(time.Millisecond))
	if _, err := unix.Setitimer(unix.ItimerReal, unix.Itimerval{Interval: tick, Value: tick}); err != nil {
		return err
	}
	<-alarms
	results := map[string]int{}
	for range times {
		results[fmt.Sprint("open:", openAndClose("/dev/shm/file", unix.O_WRONLY|unix.O_CREAT))]++
		results[fmt.Sprint("connect:", unix.Connect(socket, socketAddress("127.0.0.1:9")))]++
	}
	fmt.Println(results)
	return nil
}

func repeat(seconds int, do func()) error {
	for began := time.Now(); time.Since(began) < time.Duration(seconds)*time.Second; {
		do()
	}
	return nil
}

// deepOpen returns a function that opens a file 1,000 directories down.
func deepOpen() func() {
	dir := "/dev/shm" + strings.Repeat("/d", 1000)
	_ = os.MkdirAll(dir, 0o755)
	_ = os.Chdir(dir)
	return func() { _ = openAndClose("file", unix.O_WRONLY|unix.O_CREAT) }
}

var largeArguments = strings.Fields(strings.Repeat(strings.Repeat("x", 1000)+" ", 120))

func badExec() { _ = unix.Exec("/etc/passwd", largeArguments, nil) }
