package gateway

import (
	"context"
	"iter"
	"sync"

	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

// The proxy limits its own reports. This limit is above that one, and holds even if a workload has taken the proxy over.
const (
	relayedPerSecond = 200
	relayedBurst     = 10_000
)

// reports sends reports to the shim. It ignores errors, because the gateway keeps running after the shim has died.
type reports struct {
	// mu guards the fields below.
	mu   sync.Mutex
	send func(network.Report) error
	// started is whether the first report, which gives the result of the start, has been sent.
	started bool
	// early has the reports that came before then.
	early []network.Report
}

func newReports(send func(network.Report) error) *reports {
	return &reports{send: send}
}

// sendFirst sends the report that gives the result of the start, and then those that had to wait for it.
func (r *reports) sendFirst(first network.Report) {
	r.mu.Lock()
	defer r.mu.Unlock()

	_ = r.send(first)
	r.started = true
	for _, report := range r.early {
		_ = r.send(report)
	}
	r.early = nil
}

func (r *reports) attempt(attempt network.Attempt) {
	r.write(network.Report{Attempt: &attempt})
}

// relay passes on the proxy's reports, with only the fields that it may set.
func (r *reports) relay(fromProxy iter.Seq[network.Report]) {
	limiter := rate.NewLimiter(relayedPerSecond, relayedBurst)
	for report := range fromProxy {
		_ = limiter.Wait(context.Background()) // It fails only when its context ends.
		r.write(network.Report{
			Attempt:  report.Attempt,
			Exchange: report.Exchange,
			Blocked:  report.Blocked,
			Resolved: report.Resolved,
		})
	}
}

func (r *reports) write(report network.Report) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started {
		_ = r.send(report)
	} else {
		r.early = append(r.early, report)
	}
}
