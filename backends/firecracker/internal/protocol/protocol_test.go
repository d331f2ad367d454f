package protocol

import (
	"bytes"
	"context"
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

func TestMalformedRepliesBecomeSanitizedErrors(t *testing.T) {
	reply := func(body string, err error) ttrpc.Method {
		return func(context.Context, func(any) error) (any, error) { return wrapperspb.Bytes([]byte(body)), err }
	}
	forged := errdefs.ErrNotImplemented.WithMessage(strings.Repeat("line\n\x1b[2J", 1<<16))
	replies := map[string]ttrpc.Method{
		"out of range": reply(`{"Status":-1}`, nil),
		"not JSON":     reply("\x00", nil),
		"deep":         reply(strings.Repeat("[", 1<<20), nil),
		"forged code":  reply("", errgrpc.ToGRPC(forged)),
	}

	server, err := ttrpc.NewServer()
	require.NoError(t, err)
	defer server.Close()
	server.RegisterService(Service, &ttrpc.ServiceDesc{Methods: replies})
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	go func() { _ = server.Serve(t.Context(), listener) }()

	conn, err := net.Dial("unix", socket)
	require.NoError(t, err)
	client := ttrpc.NewClient(conn)
	defer client.Close()

	for name := range replies {
		_, err := Method[Key, Exit](name).Call(t.Context(), client, 1)
		require.Error(t, err, name)
		assert.Regexp(t, `^[ -~]{1,600}$`, err.Error(), name)
		assert.True(t, errdefs.IsUnknown(errgrpc.ToNative(errgrpc.ToGRPC(err))), name)
	}
}

func FuzzReceive(f *testing.F) {
	var stream bytes.Buffer
	require.ErrorIs(f, Send(&stream, strings.NewReader("text")), io.EOF)
	require.NoError(f, WriteTag(&stream, TagFlushed))
	require.NoError(f, WriteTag(&stream, TagEnd))
	f.Add(stream.Bytes())
	f.Add([]byte{0, 0, 0, 0, 255, 255, 255, 255})

	f.Fuzz(func(t *testing.T, data []byte) {
		var received, resent, again bytes.Buffer
		Receive(&received, bytes.NewReader(data), func() {})
		require.LessOrEqual(t, received.Len(), len(data))

		_ = Send(&resent, bytes.NewReader(received.Bytes()))
		Receive(&again, &resent, func() {})
		require.Equal(t, received.String(), again.String())
	})
}
