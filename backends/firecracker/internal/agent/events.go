package agent

import (
	"context"
	"encoding/json"
	"io"
	"path/filepath"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch"
)

// events sends a monitored container's events to the host. Its zero value does nothing.
type events struct {
	*watch.Watcher
	stream io.Closer
}

// sendEvents starts to monitor a container, if the host has asked for events. It may change r.Spec's seccomp profile.
func (a *Agent) sendEvents(ctx context.Context, r *protocol.RunRequest, dir string) (events, error) {
	stream, err := a.streams.take(ctx, r.EventStream)
	if stream == nil {
		return events{}, err
	}

	var mu sync.Mutex
	out := json.NewEncoder(stream)
	report := func(e backends.Event) {
		mu.Lock()
		defer mu.Unlock()
		// This fails only if the host has gone, and then the VM is about to end.
		_ = out.Encode(e)
	}

	// The watcher gets no CPU budget, because the agent's CPU time is already charged to the VM.
	watcher, err := watch.Open(r.Spec, watch.Config{
		Events:    r.Events,
		Report:    report,
		Dir:       dir,
		SharedDir: filepath.Join(a.Dir, "bpf"),
	})
	if err != nil {
		_ = stream.Close()
		return events{}, err
	}
	return events{Watcher: watcher, stream: stream}, nil
}

// stop sends the remaining events, and closes the stream.
func (e events) stop() {
	e.Close()
	if e.stream != nil {
		_ = e.stream.Close()
	}
}
