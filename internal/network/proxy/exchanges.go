package proxy

import (
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

const (
	// Requests that were allowed have a token bucket of their own, so that a flood of them cannot hide a denial.
	allowedPerSecond = 50
	allowedBurst     = 5000
	othersPerSecond  = 10
	othersBurst      = 1000

	// exchangeDelay is how long records are collected. Sending one wakes the gateway and the shim, which would otherwise
	// compete with the workload for a CPU just when its response arrives.
	exchangeDelay = 5 * time.Millisecond
	// maxQueuedExchanges bounds the records that wait for a gateway that does not read.
	maxQueuedExchanges = 1024
)

// exchangeReporter sends the records of HTTP requests to the shim, without delaying the requests.
type exchangeReporter struct {
	reporter        *reporter
	allowed, others *rate.Limiter
	// sendMu is held while records are sent, which keeps them in order.
	sendMu sync.Mutex

	// mu guards the fields below.
	mu     sync.Mutex
	queued []network.Exchange
	// dropped counts the records that have been left out since the last one that was queued.
	dropped int
}

func newExchangeReporter(r *reporter) *exchangeReporter {
	return &exchangeReporter{
		reporter: r,
		allowed:  rate.NewLimiter(allowedPerSecond, allowedBurst),
		others:   rate.NewLimiter(othersPerSecond, othersBurst),
	}
}

func (e *exchangeReporter) report(exchange network.Exchange) {
	e.reporter.count(exchange.Action)
	limiter := e.others
	if exchange.Action == network.Allowed {
		limiter = e.allowed
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.queued) >= maxQueuedExchanges || !limiter.Allow() {
		e.dropped++
		return
	}
	exchange.Dropped = e.dropped
	e.dropped = 0
	e.queued = append(e.queued, exchange)
	if len(e.queued) == 1 {
		time.AfterFunc(exchangeDelay, e.send)
	}
}

func (e *exchangeReporter) send() {
	e.sendMu.Lock()
	defer e.sendMu.Unlock()

	e.mu.Lock()
	queued := e.queued
	e.queued = nil
	e.mu.Unlock()

	for _, exchange := range queued {
		e.reporter.write(network.Report{Exchange: &exchange})
	}
}

// flush sends what is queued, and the number of dropped records that the next one would have carried. It accepts a nil receiver.
func (e *exchangeReporter) flush() {
	if e == nil {
		return
	}
	e.mu.Lock()
	if e.dropped > 0 {
		e.queued = append(e.queued, network.Exchange{Action: network.Unrecorded, Dropped: e.dropped})
		e.dropped = 0
	}
	e.mu.Unlock()
	e.send()
}
