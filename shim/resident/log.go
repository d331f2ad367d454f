package resident

import (
	"github.com/containerd/log"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

// logToContainerd sends the shim's log, and any panic, to the FIFO in the bundle that containerd copies to its own log.
func logToContainerd() {
	fd, err := unix.Open("log", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	logrus.SetOutput(lossyWriter(fd))
	_ = log.SetFormat(log.TextFormat)
	_ = unix.Dup3(fd, unix.Stderr, 0)
}

// lossyWriter writes to a non-blocking FIFO, and drops what does not fit. Waiting for room would block the shim for as
// long as containerd is down.
type lossyWriter int

func (fd lossyWriter) Write(p []byte) (int, error) {
	_, _ = unix.Write(int(fd), p)
	return len(p), nil
}
