package gvisor

import (
	"encoding/json"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/internal/listen"
)

// trace receives what a sandbox's kernel reports through its seccheck sink. A nil one does nothing.
type trace struct {
	listener *net.UnixListener
	done     chan struct{}
	decoder  *decoder
	budget   *pace.Budget
	// first gets what belongs to no container.
	first func(backends.Event)

	mu      sync.Mutex
	reports map[string]func(backends.Event) // by container
	// hidden are the programs that a rule denies, in any of the containers.
	hidden []string
}

// startTrace listens for a new sandbox, and adds the flag that makes it report.
func startTrace(c *container, req *backends.CreateRequest) (*trace, error) {
	points, err := json.Marshal(tracePoints(&req.Decision.Monitor))
	if err != nil || len(req.Decision.Monitor.Reported()) == 0 {
		return nil, err
	}
	socket, config := filepath.Join(c.runsc.Root, "trace"), filepath.Join(req.Bundle, "trace.json")
	// The sandbox waits for room on the socket, so that a busy shim loses nothing.
	session := `{"trace_session":{"name":"Default","points":` + string(points) +
		`,"sinks":[{"name":"remote","config":{"endpoint":"` + socket + `","retries":1000000,"backoff_max":"5ms"}}]}}`
	if err := errors.Join(os.MkdirAll(c.runsc.Root, 0o711), os.WriteFile(config, []byte(session), 0o600)); err != nil {
		return nil, err
	}
	t := &trace{done: make(chan struct{}), first: req.Report, hidden: req.Decision.Monitor.Hidden, reports: map[string]func(backends.Event){}}
	t.decoder, t.budget = newDecoder(&req.Decision.Monitor), pace.For(req.Decision.Spec)
	if t.listener, err = net.ListenUnix("unixpacket", &net.UnixAddr{Name: socket}); err != nil {
		return nil, err
	}
	c.runsc.Config["pod-init-config"] = config
	go t.receive()
	return t, nil
}

// follow sends a container's events to report, or with nil stops that.
func (t *trace) follow(id string, report func(backends.Event), hidden ...string) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hidden = slices.Compact(slices.Sorted(slices.Values(slices.Concat(t.hidden, hidden))))
	if t.reports[id] = report; report == nil {
		delete(t.reports, id)
	}
}

func (t *trace) receive() {
	defer close(t.done)
	conn, err := listen.Retrying(t.listener).Accept()
	if _ = t.listener.Close(); err != nil {
		return
	}
	defer conn.Close()
	packet := make([]byte, 256<<10) // more than the sender's buffer
	hello, _ := proto.Marshal(&pb.Handshake{Version: 1})
	if _, err := conn.Read(packet); err != nil {
		return
	}
	_, _ = conn.Write(hello)
	meter := t.budget.Meter()
	defer meter.Stop()
	for {
		meter.Charge()
		n, err := conn.Read(packet)
		if err != nil {
			return
		}
		id, event, lost := t.decoder.decode(packet[:n])
		if lost > 0 {
			t.first(backends.Event{Lost: lost})
		}
		if event.Kind == "" {
			continue
		}
		t.mu.Lock()
		report, hidden := t.reports[id], t.hidden
		t.mu.Unlock()
		if report == nil {
			report = t.first
		}
		if !event.Refused || slices.Contains(hidden, event.Resolved) {
			report(event)
		}
	}
}

// close waits a moment for the last events of a sandbox that has ended.
func (t *trace) close() {
	if t == nil {
		return
	}
	_ = t.listener.Close()
	t.budget.Lift()
	select {
	case <-t.done:
	case <-time.After(5 * time.Second):
	}
}
