package external

import (
	"context"
	"net"

	eventtypes "github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/internal/listen"
)

// serveEvents serves containerd's ttrpc events service on a Unix socket, for the external shim to publish to.
func (s *sandbox) serveEvents(address string) error {
	server, err := ttrpc.NewServer(ttrpc.WithServerHandshaker(ttrpc.UnixSocketRequireSameUser()))
	if err != nil {
		return err
	}
	listener, err := net.Listen("unix", address)
	if err != nil {
		return err
	}

	s.events = server
	eventsapi.RegisterTTRPCEventsService(server, s)
	go server.Serve(context.Background(), listen.Retrying(listener)) //nolint:errcheck // It returns when it is closed.
	return nil
}

// Forward receives an event from the external shim. No event is passed on to containerd, because the task service
// publishes its own.
func (s *sandbox) Forward(_ context.Context, req *eventsapi.ForwardRequest) (*emptypb.Empty, error) {
	payload := req.GetEnvelope().GetEvent().GetValue()
	switch req.GetEnvelope().GetTopic() {
	case "/tasks/oom":
		s.onOOM(payload)
	case "/tasks/exit":
		s.onExit(payload)
	}
	return &emptypb.Empty{}, nil
}

func (s *sandbox) onOOM(payload []byte) {
	var event eventtypes.TaskOOM
	if err := proto.Unmarshal(payload, &event); err != nil {
		return
	}
	c := s.container(event.GetContainerID())
	if c == nil {
		return
	}

	select {
	case c.oom <- struct{}{}:
	default: // An earlier kill has not been read yet, and stands for this one too.
	}
}

func (s *sandbox) onExit(payload []byte) {
	var event eventtypes.TaskExit
	if err := proto.Unmarshal(payload, &event); err != nil {
		return
	}
	isInit := event.GetID() == event.GetContainerID()
	if c := s.container(event.GetID()); isInit && c != nil {
		c.exitEventOnce.Do(func() { close(c.exitEvent) })
	}
}
