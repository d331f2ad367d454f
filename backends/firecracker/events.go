package firecracker

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
)

const (
	// maxEventSize has room for the longest command line that the agent reads, after JSON escaping.
	maxEventSize = 4 << 20
	// maxLost keeps a guest from overflowing the count of dropped events.
	maxLost = 1 << 24
)

// receiveEvents opens the stream on which the agent reports a monitored container's events, and adds it to request.
func (c *container) receiveEvents(ctx context.Context, request *protocol.RunRequest) error {
	request.Events = c.req.Decision.Monitor.Reported()
	if len(request.Events) == 0 {
		return nil
	}
	key, stream, err := c.machine.openStream(ctx)
	if err != nil {
		return err
	}
	request.EventStream = key
	c.eventStream = stream
	c.eventsEnded = make(chan struct{})

	budget := pace.For(c.req.Decision.Spec)
	go func() {
		defer close(c.eventsEnded)
		defer stream.Close()
		meter := budget.Meter()
		defer meter.Stop()

		lines := bufio.NewScanner(stream)
		lines.Buffer(nil, maxEventSize)
		for lines.Scan() {
			c.req.Report(decodeEvent(lines.Bytes()))
			meter.Charge()
		}
		if errors.Is(lines.Err(), bufio.ErrTooLong) {
			// The rest of the stream cannot be read, and the container must not go on unmonitored.
			c.machine.kill()
		}
	}()
	return nil
}

// decodeEvent decodes a line from the guest. A line that is not a valid event counts as one lost event.
func decodeEvent(line []byte) backends.Event {
	var event backends.Event
	err := json.Unmarshal(line, &event)
	if err != nil || event.Lost < 0 || event.Lost > maxLost {
		return backends.Event{Lost: 1}
	}
	return event
}

// awaitEvents waits for the last events of a container that has finished.
func (c *container) awaitEvents() {
	if c.eventsEnded == nil {
		return
	}
	select {
	case <-c.eventsEnded:
	case <-time.After(c.machine.agentTimeout):
		// A pod's guest must not go on reporting events for a container that has ended.
		_ = c.eventStream.Close()
	}
}
