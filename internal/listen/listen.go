// Package listen keeps a server listening through the errors that accept(2) can return.
package listen

import (
	"errors"
	"net"
	"time"
)

// The delay between attempts doubles from minRetryDelay up to maxRetryDelay.
const (
	minRetryDelay = 5 * time.Millisecond
	maxRetryDelay = 250 * time.Millisecond
)

// Retrying returns a listener whose Accept fails only once it is closed. It retries after any other error, because
// that concerns a single connection (EPROTO) or a temporary shortage of descriptors or memory (EMFILE, ENOMEM).
func Retrying(listener net.Listener) net.Listener {
	return retryingListener{listener}
}

type retryingListener struct{ net.Listener }

func (l retryingListener) Accept() (net.Conn, error) {
	for delay := minRetryDelay; ; delay = min(2*delay, maxRetryDelay) {
		conn, err := l.Listener.Accept()
		if err == nil || errors.Is(err, net.ErrClosed) {
			return conn, err
		}
		time.Sleep(delay)
	}
}
