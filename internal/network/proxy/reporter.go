package proxy

import (
	"fmt"
	"net/netip"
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
	// learningBurst replaces reportBurst where allowed attempts are recorded too, to make an allow-list from.
	learningBurst = 2000

	// An attempt that equals one of the last maxRecentAttempts is reported once in repeatInterval.
	maxRecentAttempts = 1024
	repeatInterval    = time.Minute

	// countInterval is how long blocked attempts are added up before their number is sent.
	countInterval = 50 * time.Millisecond

	// DNS answers have a token bucket of their own.
	answersPerSecond = 50
	answerBurst      = 1000
)

// reporter sends reports to the shim, through the gateway. It is rate-limited, so a workload cannot flood the audit log.
type reporter struct {
	send func(network.Report) error
	// countBlocked is whether the shim wants the number of blocked attempts, including those that are not reported.
	countBlocked bool
	answers      *rate.Limiter

	// mu guards the fields below.
	mu sync.Mutex
	// lastReported has the time at which each recent attempt was reported.
	lastReported *simplelru.LRU[string, time.Time]
	limiter      *rate.Limiter
	// dropped counts the attempts that the limiter has suppressed since the last one that was reported.
	dropped int
	// blocked counts the blocked attempts since their number was last sent.
	blocked int
}

func newReporter(send func(network.Report) error, countBlocked, recordsEverything bool) *reporter {
	burst := reportBurst
	if recordsEverything {
		burst = learningBurst
	}
	lastReported, _ := simplelru.NewLRU[string, time.Time](maxRecentAttempts, nil) // Only a size below 1 fails.
	return &reporter{
		send:         send,
		countBlocked: countBlocked,
		answers:      rate.NewLimiter(answersPerSecond, answerBurst),
		lastReported: lastReported,
		limiter:      rate.NewLimiter(reportsPerSecond, burst),
	}
}

// report sends an attempt to the shim, unless it repeats a recent one or exceeds the rate limit.
func (r *reporter) report(attempt network.Attempt) {
	key := fmt.Sprint(attempt)
	r.mu.Lock()
	defer r.mu.Unlock()

	r.countLocked(attempt.Action)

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
	r.write(network.Report{Attempt: &attempt})
}

// count adds an attempt that is not reported through here to the number of those that were blocked.
func (r *reporter) count(action string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.countLocked(action)
}

func (r *reporter) countLocked(action string) {
	if !r.countBlocked || action != network.Blocked {
		return
	}
	r.blocked++
	if r.blocked == 1 {
		time.AfterFunc(countInterval, r.sendBlockedCount)
	}
}

// forget makes every attempt count as new. After the rules have changed, one that is blocked again needs its record.
func (r *reporter) forget() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastReported.Purge()
}

// resolved tells the shim which addresses a name has.
func (r *reporter) resolved(name string, addresses []netip.Addr) {
	if r.answers.Allow() {
		r.write(network.Report{Resolved: &network.Resolved{Name: name, Addresses: addresses}})
	}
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
		r.write(network.Report{Attempt: &network.Attempt{Action: network.Unrecorded, Dropped: r.dropped}})
		r.dropped = 0
	}
}

// write ignores errors. They mean that the gateway has died, which the proxy learns from its socket for calls.
func (r *reporter) write(report network.Report) {
	_ = r.send(report)
}
