package doctor

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

const (
	leftoversSubject = "leftovers"
	// recheckDelay is long enough for a container that is being created or deleted to stop looking abandoned.
	recheckDelay = 2 * time.Second
)

// examineLeftovers finds the containers and cache entries that a crash left behind and that containerd will not clean
// up. With o.Fix, it removes them.
func (o Options) examineLeftovers(ctx context.Context) []Finding {
	var findings []Finding
	store := state.NewStore(o.Dirs)
	for _, record := range abandonedContainers(store) {
		what := fmt.Sprintf("the container %s/%s, whose shim or bundle is gone", record.Namespace, record.ID)
		findings = append(findings, o.handleLeftover(what, func() error { return o.removeContainer(ctx, record) }))
	}

	// List's error names the containers whose records cannot be read.
	_, err := store.List()
	if err != nil {
		findings = append(findings, warning(leftoversSubject, err.Error(), "delete that container with its client"))
	}

	for _, backend := range o.Backends {
		for _, dir := range staleCacheDirs(backend) {
			findings = append(findings, o.handleLeftover("the half-made "+dir, func() error { return os.RemoveAll(dir) }))
		}
	}

	if len(findings) == 0 {
		return []Finding{passed(leftoversSubject, "none")}
	}
	return findings
}

// handleLeftover reports one leftover. With o.Fix, it first calls remove.
func (o Options) handleLeftover(what string, remove func() error) Finding {
	if !o.Fix {
		return warning(leftoversSubject, what, "run bulkhead doctor --fix")
	}
	if err := remove(); err != nil {
		message := fmt.Sprintf("could not remove %s: %v", what, err)
		return problem(leftoversSubject, message, "correct that, and run bulkhead doctor --fix again as root")
	}
	return passed(leftoversSubject, "removed "+what)
}

// abandonedContainers returns the containers that look abandoned both now and after recheckDelay.
func abandonedContainers(store state.Store) []*state.Record {
	suspects := store.Abandoned()
	if len(suspects) == 0 {
		return nil
	}
	time.Sleep(recheckDelay)

	var confirmed []*state.Record
	for _, record := range store.Abandoned() {
		// The shim is compared too, because a new container may have taken the name meanwhile.
		isSame := func(suspect *state.Record) bool { return suspect.Dir() == record.Dir() && suspect.Shim == record.Shim }
		if slices.ContainsFunc(suspects, isSame) {
			confirmed = append(confirmed, record)
		}
	}
	return confirmed
}

func (o Options) removeContainer(ctx context.Context, record *state.Record) error {
	// The backends wait for their child processes through the reaper.
	if err := reap.Start(); err != nil {
		return err
	}
	defer invocation.RemoveIfDead(record.Socket)
	return o.newManager(record.Namespace).RemoveOrphan(ctx, record)
}

func staleCacheDirs(backend backends.Backend) []string {
	if sweeper, ok := backend.(backends.CacheSweeper); ok {
		return sweeper.StaleCacheDirs()
	}
	return legacyStaleCacheDirs(backend)
}
