// Package events sends task events to containerd, in the order in which they
// happened, and keeps them while containerd is away.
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
	// maxQueued is far more than can pile up while containerd, which starts every exec, is away.
	maxQueued   = 2048
	callTimeout = 5 * time.Second
	maxBackoff  = time.Second
)

// Publisher is a queue of events. containerd's own puts a failed event back
// behind later ones, and gives up on it after a few seconds.
type Publisher struct {
	address, namespace string
	queue              chan item
	client             *ttrpc.Client
}

// An item is an event, or a mark that someone waits for.
type item struct {
	envelope *types.Envelope
	reached  chan struct{}
}

// NewPublisher starts a Publisher to containerd's ttrpc socket.
func NewPublisher(address, namespace string) *Publisher {
	p := &Publisher{address: strings.TrimPrefix(address, "unix://"), namespace: namespace, queue: make(chan item, maxQueued)}
	go p.run()
	return p
}

// Publish queues an event. It never waits.
func (p *Publisher) Publish(topic string, event proto.Message) {
	value, err := proto.Marshal(event)
	if err != nil {
		log.L.WithError(err).Errorf("encode a %s event", topic)
		return
	}
	select {
	case p.queue <- item{envelope: &types.Envelope{
		Timestamp: timestamppb.Now(), Namespace: p.namespace, Topic: topic,
		Event: &anypb.Any{TypeUrl: string(proto.MessageName(event)), Value: value},
	}}:
	default:
		log.L.Errorf("dropped a %s event: containerd is not taking any", topic)
	}
}

// Flush waits until the events so far have been sent, or ctx ends.
func (p *Publisher) Flush(ctx context.Context) {
	reached := make(chan struct{})
	select {
	case p.queue <- item{reached: reached}:
	case <-ctx.Done():
	}
	select {
	case <-reached:
	case <-ctx.Done():
	}
}

func (p *Publisher) run() {
	for next := range p.queue {
		if next.reached != nil {
			close(next.reached)
			continue
		}
		for backoff := 10 * time.Millisecond; p.address != "" && !p.send(next.envelope); backoff = min(2*backoff, maxBackoff) {
			time.Sleep(backoff)
		}
	}
}

// send reports whether the event is done with.
func (p *Publisher) send(envelope *types.Envelope) bool {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	if p.client == nil {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", p.address)
		if err != nil {
			return false
		}
		p.client = ttrpc.NewClient(conn)
	}
	_, err := eventsapi.NewTTRPCEventsClient(p.client).Forward(ctx, &eventsapi.ForwardRequest{Envelope: envelope})
	if _, answered := status.FromError(err); !answered {
		_ = p.client.Close()
		p.client = nil
		return false
	}
	if err != nil {
		log.L.WithError(err).Errorf("containerd rejected a %s event", envelope.GetTopic())
	}
	return true
}
