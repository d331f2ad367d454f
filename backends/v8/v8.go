// Package v8 is the backend for JavaScript and TypeScript. Each container is one jailed process of the host's Deno.
package v8

import (
	"context"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/engine"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/solo"
	"github.com/bulkhead-runtime/bulkhead/internal/engine/protocol"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const installHint = "install Deno 2.9 or later, as https://docs.deno.com/runtime/getting_started/installation/ says, " +
	"and run install deno /usr/local/bin"

type backend struct {
	engine.Engine
}

// New returns the v8 backend, with the default directories.
func New() backends.Backend {
	return NewWithDirs(backends.DefaultDirs())
}

// NewWithDirs returns the v8 backend, which keeps its state under dirs.
func NewWithDirs(dirs backends.Dirs) backends.Backend {
	return backend{engine.Engine{Kind: protocol.Deno, Dirs: dirs, RunsJavaScript: true}}
}

func (backend) Name() string { return policy.V8 }

func (backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	program, problem := oci.Find(settings, "deno", installHint, oci.PackagedDirs()...)
	if problem != "" {
		return "", policy.BackendStatus{Problem: problem}
	}
	if !oci.IsELF(program) {
		// npm and version managers put a script on PATH.
		problem = program + " is a wrapper script, which the jail cannot run; set backends.v8.path to the binary that it starts"
		return "", policy.BackendStatus{Problem: problem}
	}
	return program, engine.Status(program)
}

func (backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	return solo.Destroy(ctx, inst)
}
