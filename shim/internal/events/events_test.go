package events

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"testing"

	eventtypes "github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/emptypb"
)

type sink chan string

func (s sink) Forward(_ context.Context, r *eventsapi.ForwardRequest) (*emptypb.Empty, error) {
	s <- r.GetEnvelope().GetTopic()
	return &emptypb.Empty{}, nil
}

func TestEventsWaitForContainerdAndKeepTheirOrder(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	publisher := NewPublisher(socket, "default")
	for range 2 {
		for i := range 50 {
			publisher.Publish(fmt.Sprint("/", i), &eventtypes.TaskExit{})
		}
		listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
		require.NoError(t, err)
		server, err := ttrpc.NewServer()
		require.NoError(t, err)
		received := make(sink, 100)
		eventsapi.RegisterTTRPCEventsService(server, received)
		go func() { _ = server.Serve(t.Context(), listener) }()

		publisher.Flush(t.Context())
		require.Len(t, received, 50)
		for i := range 50 {
			require.Equal(t, fmt.Sprint("/", i), <-received)
		}
		require.NoError(t, server.Shutdown(t.Context()))
	}
}
