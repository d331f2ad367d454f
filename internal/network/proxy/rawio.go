package proxy

import (
	"errors"
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The functions here use non-blocking sockets without telling Go's scheduler. In an idle process, a system call that the
// scheduler hears of first wakes its sysmon thread, which adds to the time of each message of a handshake.

// maxRawWrite keeps a steady stream from starving other goroutines, which only sysmon can preempt it for.
const maxRawWrite = 16 << 10

// receive reads from a socket, and returns io.EOF at its end. buffer must not be empty.
func receive(fd uintptr, buffer []byte, flags uintptr) (int, error) {
	//nolint:gosec // recvfrom takes a pointer, and returns a length.
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)), flags, 0, 0)
	switch {
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	default:
		return int(n), nil
	}
}

// send writes as much to a socket as it takes. data must not be empty.
func send(fd uintptr, data []byte) (int, error) {
	if len(data) >= maxRawWrite {
		n, err := unix.Write(int(fd), data)
		return max(n, 0), err
	}
	//nolint:gosec // write takes a pointer, and returns a length.
	n, _, errno := unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// sendAll waits until a socket has taken all of the data.
func sendAll(socket syscall.RawConn, data []byte) error {
	var sendErr error
	err := socket.Write(func(fd uintptr) bool {
		for sendErr = nil; sendErr == nil && len(data) > 0; {
			var sent int
			sent, sendErr = send(fd, data)
			data = data[sent:]
		}
		return !errors.Is(sendErr, unix.EAGAIN)
	})
	return errors.Join(err, sendErr)
}
