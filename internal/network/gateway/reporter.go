package gateway

import (
	"fmt"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

const (
	// Attempts are reported through a token bucket with this rate and burst.
	reportsPerSecond = 1
	reportBurst      = 200

	// An attempt that equals one of the last maxRecentAttempts is reported once in repeatInterval.
	maxRecentAttempts = 1024
	repeatInterval    = time.Minute

	// countInterval is how long blocked attempts are added up before their number is sent.
	countInterval = 50 * time.Millisecond
)

// reporter sends reports to the shim. It is rate-limited, so a workload cannot flood the audit log.
type reporter struct {
	// countBlocked is whether the shim wants the number of blocked attempts, including those that are not reported.
	countBlocked bool

	// mu guards the fields below.
	mu   sync.Mutex
	send func(network.Report) error
	// started is whether the first report, which gives the result of the start, has been sent.
	started bool
	// early has the attempts that were reported before then.
	early []network.Attempt
	// lastReported has the time at which each recent attempt was reported.
	lastReported *simplelru.LRU[string, time.Time]
	limiter      *rate.Limiter
	// dropped counts the attempts that the limiter has suppressed since the last one that was reported.
	dropped int
	// blocked counts the blocked attempts since their number was last sent.
	blocked int
}

func newReporter(send func(network.Report) error, countBlocked bool) *reporter {
	lastReported, _ := simplelru.NewLRU[string, time.Time](maxRecentAttempts, nil) // Only a size below 1 fails.
	return &reporter{
		countBlocked: countBlocked,
		send:         send,
		lastReported: lastReported,
		limiter:      rate.NewLimiter(reportsPerSecond, reportBurst),
	}
}

// sendFirst sends the report that gives the result of the start, and then the attempts that had to wait for it.
func (r *reporter) sendFirst(first network.Report) {
	r.mu.Lock()
	defer r.mu.Unlock()

	r.write(first)
	r.started = true
	for _, attempt := range r.early {
		r.writeAttempt(attempt)
	}
}

// report sends an attempt to the shim, unless it repeats a recent one or exceeds the rate limit.
func (r *reporter) report(attempt network.Attempt) {
	key := fmt.Sprint(attempt)
	r.mu.Lock()
	defer r.mu.Unlock()

	if r.countBlocked && r.started && attempt.Action == network.Blocked {
		r.blocked++
		if r.blocked == 1 {
			time.AfterFunc(countInterval, r.sendBlockedCount)
		}
	}

	if last, ok := r.lastReported.Get(key); ok && time.Since(last) < repeatInterval {
		return
	}
	withinRate := r.limiter.Allow()
	if !withinRate {
		r.dropped++
		return
	}

	r.lastReported.Add(key, time.Now())
	attempt.Dropped = r.dropped
	r.dropped = 0
	r.writeAttempt(attempt)
}

func (r *reporter) sendBlockedCount() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.write(network.Report{Blocked: r.blocked})
	r.blocked = 0
}

// flush sends the number of dropped attempts that the next report would have carried.
func (r *reporter) flush() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.dropped > 0 {
		r.writeAttempt(network.Attempt{Action: network.Unrecorded, Dropped: r.dropped})
		r.dropped = 0
	}
}

// writeAttempt writes an attempt, or queues it until the first report is sent. The caller must hold mu.
func (r *reporter) writeAttempt(attempt network.Attempt) {
	if !r.started {
		r.early = append(r.early, attempt)
		return
	}
	r.write(network.Report{Attempt: &attempt})
}

// write ignores errors, because the gateway keeps running after the shim has died. The caller must hold mu.
func (r *reporter) write(report network.Report) {
	_ = r.send(report)
}
