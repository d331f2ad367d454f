package agent

import (
	"context"
	"encoding/json"
	"errors"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/tap"
)

// sendEvents has the host told of what a container does, if it has asked. It returns what ends that.
func (a *Agent) sendEvents(ctx context.Context, r *wire.Container, dir string) (stop func(), _ error) {
	stream, err := a.streams.take(ctx, r.EventStream)
	if stream == nil {
		return func() {}, err
	}
	var mu sync.Mutex
	out := json.NewEncoder(stream)
	t, err := tap.Open(r.Spec, dir, r.Events, func(e backends.Event) {
		mu.Lock()
		defer mu.Unlock()
		_ = out.Encode(e) // without the host, the VM is about to end
	})
	if err != nil {
		return nil, errors.Join(err, stream.Close())
	}
	return func() {
		t.Close()
		_ = stream.Close()
	}, nil
}
