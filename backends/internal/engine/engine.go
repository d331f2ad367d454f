// Package engine is what the backends v8 and component share: a container whose one process is an engine that the host has
// installed, started by bulkhead-engine.
package engine

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/solo"
	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Engine describes Deno or wasmtime.
type Engine struct {
	Kind protocol.Kind
	Dirs backends.Dirs
	// Cache is the directory for compiled code. It is empty if the engine compiles nothing before Start.
	Cache string
	// RunsJavaScript is whether a program can start threads and handle signals.
	RunsJavaScript bool
	// Ignores, if set, reports whether an event is the engine's own doing.
	Ignores func(backends.Event) bool
}

// Status completes a backend's Probe, once that has found the engine. helpers are the programs that it needs besides the
// launcher.
func Status(engine string, helpers ...string) policy.BackendStatus {
	for _, name := range append(helpers, protocol.Launcher.Program) {
		if path, err := helper.Find(name); err != nil {
			return policy.BackendStatus{Problem: path + " is not a program; install bulkhead again"}
		}
	}
	if info, err := os.Stat(engine); err == nil && info.Mode()&0o004 == 0 {
		return policy.BackendStatus{Problem: engine + " is not readable by the jail's user; run chmod a+r " + engine}
	}
	return policy.BackendStatus{Egress: network.Modes(), Events: backends.AllEvents()}
}

type launcher = helper.Process[protocol.Config, protocol.Report]

// container is a [solo.Container] whose runner executes the engine at Start.
type container struct {
	*solo.Container
	launcher *launcher
	watcher  *watcher
	// running is set once the engine has replaced the launcher.
	running atomic.Bool
}

// Create implements [backends.Backend.Create].
func (e Engine) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	config, err := e.launcherConfig(req)
	if err != nil {
		return nil, err
	}
	c := &container{}
	options := solo.Options{Compiles: e.Cache != "", Started: c.awaitEngine}
	if e.RunsJavaScript && req.Decision.Module != "" {
		options.Threads = true
		options.Handles = func(sig syscall.Signal) bool { return c.running.Load() && handles(c.Pid(), sig) }
	}
	if config.Network {
		options.NetNS = networkPath(req.Decision.Spec)
	}

	var ready protocol.Report
	c.Container, err = solo.Create(ctx, req, protocol.Launcher, options, func(l *launcher) (err error) {
		c.launcher = l
		if config.Network && options.NetNS == "" {
			if err := netns.Do(netns.Of(l.Pid()), netns.LoopbackUp); err != nil {
				return err
			}
		}
		if err := l.Configure(ctx, config); err != nil {
			return err
		}
		ready, err = l.Receive(ctx)
		return solo.NameProgram(req, err)
	})
	if err != nil {
		return nil, err
	}
	if ready.RaiseFD != 0 {
		c.serveRaise(ready.RaiseFD)
	}
	c.watcher, err = e.watch(req, c.Pid())
	if err != nil {
		c.Abort(ctx)
		return nil, err
	}
	return c, nil
}

// networkPath returns the network namespace that a spec joins, or "" if it asks for a new one.
func networkPath(spec *specs.Spec) string {
	for _, ns := range spec.Linux.Namespaces {
		if ns.Type == specs.NetworkNamespace {
			return ns.Path
		}
	}
	return ""
}

// launcherConfig translates the admitted spec for the launcher.
func (e Engine) launcherConfig(req *backends.CreateRequest) (*protocol.Config, error) {
	files, err := solo.Files(req)
	if err != nil {
		return nil, err
	}
	spec := req.Decision.Spec
	config := &protocol.Config{
		Kind:     e.Kind,
		Engine:   req.Program,
		Program:  req.Decision.Module,
		Process:  spec.Process,
		Files:    files,
		Hostname: hostname(spec),
		Network:  req.Decision.Egress != policy.EgressNone,
		Sysctl:   spec.Linux.Sysctl,
		Cache:    e.Cache,
	}
	if resources := spec.Linux.Resources; resources != nil && resources.Memory != nil && resources.Memory.Limit != nil {
		config.MemoryLimit = max(*resources.Memory.Limit, 0)
	}
	return config, nil
}

// hostname returns the container's host name. For a pod's container, CRI gives that only in the environment.
func hostname(spec *specs.Spec) string {
	const maxLength = 64
	if spec.Hostname != "" {
		return spec.Hostname
	}
	for _, entry := range slices.Backward(spec.Process.Env) {
		if name, ok := strings.CutPrefix(entry, "HOSTNAME="); ok && len(name) <= maxLength {
			return name
		}
	}
	return ""
}

// awaitEngine waits for the launcher's execve, which closes its socket.
func (c *container) awaitEngine(ctx context.Context) error {
	_, err := c.launcher.Receive(ctx)
	if noAnswer, ok := errors.AsType[*helper.NoAnswerError](err); ok {
		// Wait closes the shim's end if the engine has exited already.
		if errors.Is(noAnswer, io.EOF) || errors.Is(noAnswer, os.ErrClosed) {
			err = nil
		}
	}
	c.running.Store(err == nil)
	return err
}

func (c *container) Wait() backends.Exit {
	exit := c.Container.Wait()
	c.watcher.close()
	return exit
}
