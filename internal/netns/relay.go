package netns

import (
	"io"
	"net"
	"sync"
)

// halfCloser is a connection that supports shutdown(SHUT_WR).
type halfCloser interface {
	CloseWrite() error
}

// Relay copies data in both directions between two connections until both directions have ended. It then closes both.
func Relay(a, b net.Conn) {
	closeBoth := func() {
		_ = a.Close()
		_ = b.Close()
	}
	defer closeBoth()

	forward := func(dst, src net.Conn) {
		halfClosed := copyAndHalfClose(dst, src)
		if !halfClosed {
			closeBoth()
		}
	}
	var copies sync.WaitGroup
	copies.Go(func() { forward(a, b) })
	copies.Go(func() { forward(b, a) })
	copies.Wait()
}

// copyAndHalfClose copies src to dst, and passes EOF on as a half-close. It reports whether both steps succeeded, in
// which case the other direction can continue.
func copyAndHalfClose(dst, src net.Conn) bool {
	if _, err := io.Copy(dst, src); err != nil {
		return false
	}
	conn, ok := dst.(halfCloser)
	if !ok {
		return false
	}
	return conn.CloseWrite() == nil
}
