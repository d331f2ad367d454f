// Package wasm is the backend for WASI preview 1 modules. Each container is one runner: a jailed bulkhead-wasm process
// in the container's cgroup. Only that program links the WebAssembly engine.
package wasm

import (
	"context"
	"os/exec"
	"path/filepath"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/solo"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/codecache"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

type backend struct {
	cache codecache.Cache
}

// New returns the wasm backend, with the default directories.
func New() backends.Backend {
	return NewWithDirs(backends.DefaultDirs())
}

// NewWithDirs returns the wasm backend, which keeps compiled modules under dirs.Cache.
func NewWithDirs(dirs backends.Dirs) backends.Backend {
	return backend{cache: codecache.Cache{Dir: filepath.Join(dirs.Cache, "wasm")}}
}

func (backend) Name() string { return policy.Wasm }

func (backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	program, err := findRunner(settings)
	if err != nil {
		problem := program + " is not a program; install bulkhead again, or correct backends.wasm.path in the policy"
		return "", policy.BackendStatus{Problem: problem}
	}
	// A module has no network. That satisfies every egress mode, and leaves no connect event to miss.
	return program, policy.BackendStatus{Egress: network.Modes(), Events: []string{policy.EventExec, policy.EventConnect}}
}

// findRunner returns the path of bulkhead-wasm. With an error, it returns the path that it tried.
func findRunner(settings policy.Backend) (string, error) {
	if settings.Path == "" {
		return helper.Find(protocol.Runner.Program)
	}
	_, err := exec.LookPath(settings.Path)
	return settings.Path, err
}

func (b backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	config, err := runnerConfig(req, b.cache.Dir)
	if err != nil {
		return nil, err
	}
	load := func(r *runner) error { return b.loadModule(ctx, req, config, r) }
	c, err := solo.Create(ctx, req, protocol.Runner, solo.Options{Path: req.Program, Compiles: true}, load)
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	return solo.Destroy(ctx, inst)
}

// StaleCacheDirs implements [backends.CacheSweeper].
func (b backend) StaleCacheDirs() []string {
	return b.cache.StaleDrafts()
}
