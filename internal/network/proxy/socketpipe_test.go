package proxy

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func connectedPair(t *testing.T) (a, b *net.TCPConn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	dialled, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	accepted, err := listener.Accept()
	require.NoError(t, err)

	t.Cleanup(func() { _ = dialled.Close() })
	t.Cleanup(func() { _ = accepted.Close() })
	return dialled.(*net.TCPConn), accepted.(*net.TCPConn)
}

func newTestPipe(t *testing.T, pool pipePool) (sender *net.TCPConn, pipe *socketPipe, receiver *net.TCPConn) {
	sender, src := connectedPair(t)
	dst, receiver := connectedPair(t)
	return sender, newSocketPipe(dst, src, pool, nil), receiver
}

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestAPipeCopiesExactlyWhatItIsAskedTo(t *testing.T) {
	spliced, err := newPipePool()
	require.NoError(t, err)
	data := randomBytes(32 << 20)
	const kept = 100

	for name, pool := range map[string]pipePool{"spliced": spliced, "with no pipe to spare": nil} {
		t.Run(name, func(t *testing.T) {
			sender, pipe, receiver := newTestPipe(t, pool)
			go func() { _, _ = sender.Write(data) }()
			received := make(chan []byte)
			go func() {
				all, _ := io.ReadAll(receiver)
				received <- all
			}()

			require.NoError(t, pipe.Copy(int64(len(data)-kept)))
			require.NoError(t, pipe.dst.CloseWrite())
			assert.True(t, bytes.Equal(data[:len(data)-kept], <-received))

			rest := make([]byte, kept)
			_, err := io.ReadFull(pipe.src, rest)
			require.NoError(t, err)
			assert.Equal(t, data[len(data)-kept:], rest)
		})
	}
}

func TestAFailedSpliceLeavesNoDataForTheNextConnection(t *testing.T) {
	pool, err := newPipePool()
	require.NoError(t, err)
	sender, pipe, receiver := newTestPipe(t, pool)
	_, err = sender.Write([]byte("private"))
	require.NoError(t, err)
	require.NoError(t, receiver.Close())
	require.NoError(t, pipe.dst.CloseWrite())

	_, err = pipe.spliceWhileFast(pipeSize)
	require.ErrorAs(t, err, new(*writeError))
	require.Len(t, pool, pipeCount)
	for range pipeCount {
		_, err := unix.Read((<-pool).readEnd, make([]byte, 1))
		assert.ErrorIs(t, err, unix.EAGAIN)
	}
}
