package netns

import (
	"io"
	"net"
	"sync"
)

// Relay copies both ways between two connections until both have ended, and closes them.
func Relay(a, b net.Conn) {
	var copies sync.WaitGroup
	for to, from := range map[net.Conn]net.Conn{a: b, b: a} {
		copies.Go(func() {
			_, err := io.Copy(to, from)
			if half, ok := to.(interface{ CloseWrite() error }); !ok || err != nil || half.CloseWrite() != nil {
				_, _ = a.Close(), b.Close()
			}
		})
	}
	copies.Wait()
	_, _ = a.Close(), b.Close()
}
