// Package watch reports a container's execs, connections and writes on a Linux kernel, the host's or a guest's.
//
// It uses eBPF (package bpfwatch). On a kernel that cannot run those programs, it falls back to seccomp user
// notification (package seccompnotify).
package watch

import (
	"fmt"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/bpfwatch"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/seccompnotify"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/seccompprofile"
)

// Config says what to watch.
type Config struct {
	// Events are the kinds of event to report.
	Events []string
	// Report is called for each event.
	Report func(backends.Event)
	// Budget bounds the CPU time spent on the events, including that in Report. It may be nil.
	Budget *pace.Budget
	// Dir is a directory that belongs to the container.
	Dir string
	// SharedDir is a directory that all the watchers on this kernel share.
	SharedDir string
}

// Watcher watches one container. The methods of a nil Watcher do nothing.
type Watcher struct {
	config Config

	// programs is set if eBPF is used, and reader once Attach has succeeded.
	programs *bpfwatch.Programs
	reader   *bpfwatch.Reader

	// listener is set if seccomp user notification is used.
	listener *seccompnotify.Listener
}

// Open prepares to watch a container. It must be called before the runtime gets spec, because it may replace the
// seccomp profile. If config has no events, it returns nil and changes nothing.
func Open(spec *specs.Spec, config Config) (*Watcher, error) {
	if len(config.Events) == 0 {
		return nil, nil
	}
	config.Report = withContainerUIDs(spec.Linux.UIDMappings, config.Report)
	// The caller's copy of the spec is shallow.
	spec.Linux = new(*spec.Linux)

	programs, err := bpfwatch.Open(config.SharedDir)
	if err == nil {
		return useEBPF(spec, config, programs)
	}

	log.L.WithError(err).Warn("monitoring with seccomp notifications, since eBPF is not available; run bulkhead doctor")
	listener, err := seccompnotify.Listen(spec, config.Dir, config.Events, config.Budget, config.Report)
	if err != nil {
		return nil, err
	}
	return &Watcher{listener: listener}, nil
}

// useEBPF adapts the spec's seccomp profile to the programs. The container must have a filter, because that is how the
// programs tell the workload from the runtime. On tracepoints, the filter must also block what the programs cannot see.
func useEBPF(spec *specs.Spec, config Config, programs *bpfwatch.Programs) (*Watcher, error) {
	profile := seccompprofile.OrAllowAll(spec.Linux.Seccomp)
	if !programs.OnLSM() {
		var err error
		profile, err = seccompprofile.NativeOnly(profile)
		if err != nil {
			programs.Close()
			return nil, err
		}
	}
	spec.Linux.Seccomp = profile
	return &Watcher{config: config, programs: programs}, nil
}

// withContainerUIDs wraps report, to translate each event's host UID into the container's user namespace.
func withContainerUIDs(mappings []specs.LinuxIDMapping, report func(backends.Event)) func(backends.Event) {
	return func(event backends.Event) {
		for _, m := range mappings {
			if event.UID >= m.HostID && event.UID-m.HostID < m.Size {
				event.UID = event.UID - m.HostID + m.ContainerID
				break
			}
		}
		report(event)
	}
}

// Attach starts reporting. It must be called after the runtime has created the container, and before Start or any exec.
func (w *Watcher) Attach(initPid int) error {
	if w == nil || w.programs == nil {
		return nil
	}
	reader, err := w.programs.Watch(initPid, w.config.Events, w.config.Budget, w.config.Report)
	if err != nil {
		return fmt.Errorf("monitor the container: %w", err)
	}
	w.reader = reader
	return nil
}

// Close reports the container's last events, and stops watching. The container's processes must have exited.
func (w *Watcher) Close() {
	if w == nil {
		return
	}
	if w.listener != nil {
		w.listener.Close()
		return
	}
	if w.reader != nil {
		w.reader.Close()
	}
	w.programs.Close()
}
