package drain

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// The kernel has no event for a pipe that has become empty, so WaitUntilRead looks at intervals that grow.
const (
	firstInterval   = 100 * time.Microsecond
	longestInterval = 10 * time.Millisecond
)

// WaitUntilRead waits until the pipe or FIFO that writer writes to is empty, or has no reader left. It gives up after
// timeout.
func WaitUntilRead(writer *os.File, timeout time.Duration) {
	deadline := time.Now().Add(timeout)
	_ = Control(writer, func(fd int) error {
		watched := []unix.PollFd{{Fd: int32(fd)}} //nolint:gosec // A descriptor is a C int.
		for interval := firstInterval; time.Now().Before(deadline); interval = min(2*interval, longestInterval) {
			// TIOCINQ is another name for FIONREAD.
			unread, err := unix.IoctlGetUint32(fd, unix.TIOCINQ)
			if err != nil || unread == 0 {
				return err
			}

			// This asks for no event, so it sleeps. Only POLLERR ends it early, which means that there is no reader.
			sleep := unix.NsecToTimespec(interval.Nanoseconds())
			ready, err := unix.Ppoll(watched, &sleep, nil)
			if ready != 0 && !errors.Is(err, unix.EINTR) {
				return err
			}
		}
		return nil
	})
}
