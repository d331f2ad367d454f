package doctor

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// settling is long enough for a container that is just being made or deleted to stop looking abandoned.
const settling = 2 * time.Second

// examineLeftovers finds what no containerd will clean up, and with fix removes it.
func examineLeftovers(ctx context.Context, all []backends.Backend, fix bool) (findings []Finding) {
	report := func(what string, remove func() error) {
		finding := Finding{"leftovers", Warning, what, "run bulkhead doctor --fix"}
		if fix {
			finding = Finding{Subject: "leftovers", Status: OK, Message: "removed " + what}
			if err := remove(); err != nil {
				finding = Finding{"leftovers", Problem, fmt.Sprintf("could not remove %s: %v", what, err), "mend that, and run bulkhead doctor --fix again as root"}
			}
		}
		findings = append(findings, finding)
	}
	for _, r := range abandoned() {
		report(fmt.Sprintf("the container %s/%s, whose shim or bundle is gone", r.Namespace, r.ID), func() error {
			if err := reap.Start(); err != nil {
				return err
			}
			defer invocation.RemoveIfDead(r.Socket)
			return sandbox.NewManager(sandbox.Config{Backends: all, Store: state.NewStore(backends.DefaultDirs()), Host: sandbox.LinuxHost{}}).RemoveOrphan(ctx, r)
		})
	}
	if _, err := state.NewStore(backends.DefaultDirs()).List(); err != nil {
		findings = append(findings, Finding{"leftovers", Warning, err.Error(), "delete that container with its client"})
	}
	for _, b := range all {
		if sweeper, ok := b.(backends.Sweeper); ok {
			for _, dir := range sweeper.Litter() {
				report("the half-made "+dir, func() error { return os.RemoveAll(dir) })
			}
		}
	}
	if len(findings) == 0 {
		return []Finding{{Subject: "leftovers", Status: OK, Message: "none"}}
	}
	return findings
}

func abandoned() []*state.Record {
	first := state.NewStore(backends.DefaultDirs()).Abandoned()
	if len(first) == 0 {
		return nil
	}
	time.Sleep(settling)
	return slices.DeleteFunc(state.NewStore(backends.DefaultDirs()).Abandoned(), func(r *state.Record) bool {
		return !slices.ContainsFunc(first, func(before *state.Record) bool { return before.Dir() == r.Dir() && before.Shim == r.Shim })
	})
}
