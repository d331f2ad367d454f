// Package events delivers task events to containerd in the order in which they happened. It keeps them while
// containerd is not running.
package events

import (
	"context"
	"net"
	"strings"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const (
	// maxQueued is far more than can pile up while containerd is down, since no exec can be started without it.
	maxQueued   = 2048
	callTimeout = 5 * time.Second
	minBackoff  = 10 * time.Millisecond
	maxBackoff  = time.Second
)

// Publisher is a queue of events. It replaces containerd's own publisher, which puts a failed event back behind later
// ones, and drops it after a few seconds.
type Publisher struct {
	address   string
	namespace string
	queue     chan queueEntry
	// client is nil while there is no connection. Only the goroutine that runs deliverAll uses it.
	client *ttrpc.Client
}

// queueEntry holds either an event, or a channel that Flush waits on.
type queueEntry struct {
	envelope *types.Envelope
	flushed  chan struct{}
}

// NewPublisher starts a Publisher to containerd's ttrpc socket. With an empty address, it discards the events.
func NewPublisher(address, namespace string) *Publisher {
	p := &Publisher{
		address:   strings.TrimPrefix(address, "unix://"),
		namespace: namespace,
		queue:     make(chan queueEntry, maxQueued),
	}
	go p.deliverAll()
	return p
}

// Publish queues an event, and never blocks.
func (p *Publisher) Publish(topic string, event proto.Message) {
	value, err := proto.Marshal(event)
	if err != nil {
		log.L.WithError(err).Errorf("encode a %s event", topic)
		return
	}
	envelope := &types.Envelope{
		Timestamp: timestamppb.Now(),
		Namespace: p.namespace,
		Topic:     topic,
		Event:     &anypb.Any{TypeUrl: string(proto.MessageName(event)), Value: value},
	}

	select {
	case p.queue <- queueEntry{envelope: envelope}:
	default:
		log.L.Errorf("dropped a %s event: containerd is not taking any", topic)
	}
}

// Flush returns when the queued events have been delivered, or when ctx is done.
func (p *Publisher) Flush(ctx context.Context) {
	flushed := make(chan struct{})
	select {
	case p.queue <- queueEntry{flushed: flushed}:
	case <-ctx.Done():
	}
	select {
	case <-flushed:
	case <-ctx.Done():
	}
}

func (p *Publisher) deliverAll() {
	for entry := range p.queue {
		switch {
		case entry.flushed != nil:
			close(entry.flushed)
		case p.address != "":
			p.deliver(entry.envelope)
		}
	}
}

// deliver retries until containerd has answered.
func (p *Publisher) deliver(envelope *types.Envelope) {
	backoff := minBackoff
	for {
		err := p.forward(envelope)
		if err == nil {
			return
		}
		time.Sleep(backoff)
		backoff = min(2*backoff, maxBackoff)
	}
}

// forward returns an error only if containerd did not answer. An event that it has rejected is not worth a retry.
func (p *Publisher) forward(envelope *types.Envelope) error {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()

	if p.client == nil {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", p.address)
		if err != nil {
			return err
		}
		p.client = ttrpc.NewClient(conn)
	}

	_, err := eventsapi.NewTTRPCEventsClient(p.client).Forward(ctx, &eventsapi.ForwardRequest{Envelope: envelope})
	if _, answered := status.FromError(err); !answered {
		_ = p.client.Close()
		p.client = nil
		return err
	}
	if err != nil {
		log.L.WithError(err).Errorf("containerd rejected a %s event", envelope.GetTopic())
	}
	return nil
}
