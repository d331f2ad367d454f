package firecracker

import (
	"bufio"
	"context"
	"encoding/json"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
)

// maxEventSize has room for the longest command line that the agent reads, escaped.
const maxEventSize = 4 << 20

// maxLost keeps a guest from overflowing the count of dropped events.
const maxLost = 1 << 24

// receiveEvents opens the stream on which the agent tells what the container does, if that is wanted.
func (c *container) receiveEvents(ctx context.Context, run *wire.Container) error {
	if run.Events = c.req.Decision.Monitor.Reported(); len(run.Events) == 0 {
		return nil
	}
	key, stream, err := c.machine.stream(ctx)
	if err != nil {
		return err
	}
	run.EventStream, c.eventsEnded = key, make(chan struct{})
	c.events = stream
	budget := pace.For(c.req.Decision.Spec)
	go func() {
		defer close(c.eventsEnded)
		defer stream.Close()
		meter := budget.Meter()
		defer meter.Stop()
		lines := bufio.NewScanner(stream)
		for lines.Buffer(nil, maxEventSize); lines.Scan(); {
			var event backends.Event
			if json.Unmarshal(lines.Bytes(), &event) != nil || event.Lost < 0 || event.Lost > maxLost {
				event = backends.Event{Lost: 1}
			}
			c.req.Report(event)
			meter.Charge()
		}
		if lines.Err() == bufio.ErrTooLong { //nolint:errorlint // Scanner returns it bare.
			c.machine.kill() // it would go on unwatched
		}
	}()
	return nil
}

func (c *container) awaitEvents() {
	if c.eventsEnded == nil {
		return
	}
	select {
	case <-c.eventsEnded:
	case <-time.After(c.machine.patience):
		// A pod's guest must not go on reporting for a container that has ended.
		_ = c.events.Close()
	}
}

// Spent is for the whole machine, as the node sees it.
func (c *container) Spent() backends.ResourceUsage { return c.machine.cgroup.group.ResourceUsage() }
