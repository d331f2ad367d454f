package agent

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"path/filepath"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch"
)

// events sends the host what a container does. Its zero value does nothing.
type events struct {
	*watch.Watcher
	stream io.Closer
}

// sendEvents has the host told of what a container does, if it has asked. It may change the seccomp profile in r.Spec.
func (a *Agent) sendEvents(ctx context.Context, r *wire.Container, dir string) (events, error) {
	stream, err := a.streams.take(ctx, r.EventStream)
	if stream == nil {
		return events{}, err
	}
	var mu sync.Mutex
	out := json.NewEncoder(stream)
	report := func(e backends.Event) {
		mu.Lock()
		defer mu.Unlock()
		_ = out.Encode(e) // without the host, the VM is about to end
	}
	// The agent needs no budget: its time is the VM's.
	watcher, err := watch.Open(r.Spec, watch.Config{Events: r.Events, Report: report, Dir: dir, SharedDir: filepath.Join(a.Dir, "bpf")})
	if err != nil {
		return events{}, errors.Join(err, stream.Close())
	}
	return events{Watcher: watcher, stream: stream}, nil
}

// stop sends the last events.
func (e events) stop() {
	e.Close()
	if e.stream != nil {
		_ = e.stream.Close()
	}
}
