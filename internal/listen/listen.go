// Package listen keeps a server listening through the errors that accept(2) can return.
package listen

import (
	"errors"
	"net"
	"time"
)

const (
	firstDelay = 5 * time.Millisecond
	maxDelay   = 250 * time.Millisecond
)

// Retrying returns a listener whose Accept fails only once it is closed. Any other error is about
// one connection, or about a shortage of descriptors or memory that will pass.
func Retrying(listener net.Listener) net.Listener { return retrying{listener} }

type retrying struct{ net.Listener }

func (l retrying) Accept() (net.Conn, error) {
	for delay := firstDelay; ; delay = min(2*delay, maxDelay) {
		conn, err := l.Listener.Accept()
		if err == nil || errors.Is(err, net.ErrClosed) {
			return conn, err
		}
		time.Sleep(delay)
	}
}
