package listen

import (
	"net"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// flakyListener returns each of its errors before it accepts a connection.
type flakyListener struct {
	net.Listener
	errs []error
}

func (l *flakyListener) Accept() (net.Conn, error) {
	if len(l.errs) == 0 {
		return l.Listener.Accept()
	}
	err := l.errs[0]
	l.errs = l.errs[1:]
	return nil, err
}

func TestAcceptRetriesUntilClosed(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	inner, err := net.Listen("unix", socket)
	require.NoError(t, err)
	listener := Retrying(&flakyListener{inner, []error{syscall.EMFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.EPROTO}})
	client, err := net.Dial("unix", socket)
	require.NoError(t, err)
	defer client.Close()

	conn, err := listener.Accept()
	require.NoError(t, err)
	require.NoError(t, conn.Close())

	require.NoError(t, listener.Close())
	_, err = listener.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
}
