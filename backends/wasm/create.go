package wasm

import (
	"context"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/solo"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
)

type runner = helper.Process[protocol.Config, protocol.Report]

// runnerConfig translates the admitted spec for the runner.
func runnerConfig(req *backends.CreateRequest, cacheDir string) (*protocol.Config, error) {
	files, err := solo.Files(req)
	if err != nil {
		return nil, err
	}
	return &protocol.Config{Module: req.Decision.Module, Process: req.Decision.Spec.Process, Files: files, Cache: cacheDir}, nil
}

// loadModule configures the runner, waits until it has compiled the module, and updates the cache.
func (b backend) loadModule(ctx context.Context, req *backends.CreateRequest, config *protocol.Config, r *runner) error {
	if err := r.Configure(ctx, config); err != nil {
		return err
	}
	loaded, err := r.Receive(ctx)
	if err != nil {
		return solo.NameProgram(req, err)
	}
	ready, err := r.Receive(ctx)
	if err != nil {
		return solo.NameProgram(req, err)
	}

	// The digest is taken from the first report, because by the second the runner has parsed the module.
	if !ready.Compiled {
		b.cache.MarkUsed(loaded.Digest)
		return nil
	}
	if err := collect(b.cache, r.Pid(), loaded.Digest); err != nil {
		log.G(ctx).WithError(err).Warn("could not cache the compiled module")
	}
	return nil
}
