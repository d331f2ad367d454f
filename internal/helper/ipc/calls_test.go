package ipc

import (
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func startServer(t *testing.T, handle func(string) (string, error)) *Client[string, string] {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_NONBLOCK|syscall.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	go func() {
		socket := os.NewFile(uintptr(fds[1]), "client")
		defer socket.Close()
		_ = Serve(socket, handle)
	}()

	client := NewClient[string, string](os.NewFile(uintptr(fds[0]), "server"))
	t.Cleanup(client.Close)
	return client
}

func TestACallNeverGetsTheResponseToOneThatTimedOut(t *testing.T) {
	release := make(chan struct{})
	client := startServer(t, func(request string) (string, error) {
		<-release
		if request == "bad" {
			return "", errors.New("no such thing")
		}
		return "for " + request, nil
	})

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := client.Call(ctx, "first")
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	close(release)

	response, err := client.Call(t.Context(), "second")
	require.NoError(t, err)
	assert.Equal(t, "for second", response)
	_, err = client.Call(t.Context(), "bad")
	assert.EqualError(t, err, "no such thing")
}

func TestAnOversizedResponseIsRefused(t *testing.T) {
	client := startServer(t, func(string) (string, error) { return strings.Repeat("x", 2*maxResponseSize), nil })
	_, err := client.Call(t.Context(), "")
	assert.ErrorContains(t, err, "too long")
}
