package engine

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/bpfwatch"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// watcher reports a container's connections and writes. Package solo reports its one exec.
type watcher struct {
	programs *bpfwatch.Programs
	reader   *bpfwatch.Reader
}

// watch returns nil if there is nothing to watch. Unlike runc, an engine has no fallback for a kernel without eBPF.
func (e Engine) watch(req *backends.CreateRequest, pid int) (*watcher, error) {
	decision := req.Decision
	events := slices.DeleteFunc(slices.Clone(decision.Monitor.Reported()), func(event string) bool {
		return event == policy.EventExec || event == policy.EventConnect && decision.Egress == policy.EgressNone
	})
	if len(events) == 0 || decision.Module == "" {
		return nil, nil
	}

	programs, err := bpfwatch.Open(filepath.Join(e.Dirs.Run, ".bpf"))
	if err != nil {
		return nil, fmt.Errorf("backend %s cannot report %s events without eBPF (%w); "+
			"remove them from monitor.events and monitor.rules", decision.Backend.Name, events[0], err)
	}
	reader, err := programs.Watch(pid, events, pace.For(decision.Spec), func(event backends.Event) {
		if e.Ignores == nil || !e.Ignores(event) {
			req.Report(event)
		}
	})
	if err != nil {
		programs.Close()
		return nil, fmt.Errorf("monitor the container: %w", err)
	}
	return &watcher{programs: programs, reader: reader}, nil
}

// close reports the last events. It accepts nil.
func (w *watcher) close() {
	if w != nil {
		w.reader.Close()
		w.programs.Close()
	}
}
