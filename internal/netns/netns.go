// Package netns runs code inside a network namespace, reads and applies the configuration of its interfaces, and
// relays connections that cross from one network stack to another.
package netns

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Of returns the path of a process's network namespace.
func Of(pid int) string {
	return fmt.Sprintf("/proc/%d/ns/net", pid)
}

// Do calls f on an OS thread that has joined the network namespace at path. Sockets, devices and processes that f
// creates stay in that namespace. Goroutines that f starts do not run in it.
func Do(path string, f func() error) error {
	target, err := os.Open(path)
	if err != nil {
		return err
	}
	defer target.Close()

	done := make(chan error, 1)
	go func() { done <- doOnLockedThread(target, f) }()
	return <-done
}

// doOnLockedThread needs a goroutine of its own. If the thread cannot return to its original namespace, it stays
// locked, so that the Go runtime ends it with the goroutine and schedules nothing else on it.
func doOnLockedThread(target *os.File, f func() error) error {
	runtime.LockOSThread()
	original, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer original.Close()

	err = unix.Setns(int(target.Fd()), unix.CLONE_NEWNET)
	if err == nil {
		err = f()
	}

	restoreErr := unix.Setns(int(original.Fd()), unix.CLONE_NEWNET)
	if restoreErr != nil {
		return errors.Join(err, restoreErr)
	}
	runtime.UnlockOSThread()
	return err
}

// LoopbackUp brings up lo in the calling thread's namespace.
func LoopbackUp() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)

	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, request); err != nil {
		return err
	}
	request.SetUint16(request.Uint16() | unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
