// Package watch reports what a container does on a Linux kernel, the host's or a guest's. It uses
// eBPF, and on a kernel that cannot run those programs, seccomp's user notifications.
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
	Events []string
	Report func(backends.Event)
	// Budget bounds the CPU time spent on the events, in Report too. It may be nil.
	Budget *pace.Budget
	// Dir is a directory of the container's own, and SharedDir one that all on this kernel share.
	Dir, SharedDir string
}

// Watcher watches one container. A nil one does nothing.
type Watcher struct {
	config   Config
	programs *bpfwatch.Programs
	watch    *bpfwatch.Watch
	// listener is used in place of the programs.
	listener *seccompnotify.Listener
}

// Open must be called before the runtime gets spec, whose seccomp profile it may replace.
// With no events it returns nil, and changes nothing.
func Open(spec *specs.Spec, config Config) (*Watcher, error) {
	if len(config.Events) == 0 {
		return nil, nil
	}
	config.Report = withContainerUIDs(spec.Linux.UIDMappings, config.Report)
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

// useEBPF fits the spec's seccomp profile to the programs. They need it to have one, since that
// filter is how they tell the workload from the runtime.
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

// withContainerUIDs turns the host's user IDs in events into those of the container's user namespace.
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

// Attach must be called once the runtime has created the container, and before any of its processes start.
func (w *Watcher) Attach(initPid int) (err error) {
	if w == nil || w.programs == nil {
		return nil
	}
	w.watch, err = w.programs.Watch(initPid, w.config.Events, w.config.Budget, w.config.Report)
	if err != nil {
		return fmt.Errorf("monitor the container: %w", err)
	}
	return nil
}

// Close reports the container's last events. Its processes must have ended.
func (w *Watcher) Close() {
	if w == nil {
		return
	}
	if w.listener != nil {
		w.listener.Close()
		return
	}
	if w.watch != nil {
		w.watch.Close()
	}
	w.programs.Close()
}
