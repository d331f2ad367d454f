package gateway

import (
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

// A sandbox gets a burst of records, and then one a second. The same attempt gets one a minute.
const (
	recordBurst    = 200
	repeatInterval = time.Minute
)

const countInterval = 50 * time.Millisecond

// journal tells the shim of attempts, at a rate that a workload cannot raise.
type journal struct {
	mu      sync.Mutex
	out     *json.Encoder
	recent  *simplelru.LRU[string, time.Time]
	limit   *rate.Limiter
	dropped int
	// held has what was noted before the shim was told that the gateway is ready.
	held    []network.Attempt
	isReady bool
	// If counts is set, blocked is those since the shim was last told.
	counts  bool
	blocked int
}

func newJournal(out io.Writer) *journal {
	recent, _ := simplelru.NewLRU[string, time.Time](1024, nil) // only a size of zero fails
	return &journal{out: json.NewEncoder(out), recent: recent, limit: rate.NewLimiter(1, recordBurst)}
}

// ready tells the shim how the start went.
func (j *journal) ready(taken *netns.MovedInterfaces, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	first := network.Report{Taken: taken}
	if err != nil {
		first.Error = err.Error()
	}
	_ = j.out.Encode(first)
	j.isReady = true
	for _, attempt := range j.held {
		j.write(attempt)
	}
}

func (j *journal) note(attempt network.Attempt) {
	key := fmt.Sprint(attempt)
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.counts && j.isReady && attempt.Action == network.Blocked {
		if j.blocked++; j.blocked == 1 {
			time.AfterFunc(countInterval, j.tellCount)
		}
	}
	if last, seen := j.recent.Get(key); seen && time.Since(last) < repeatInterval {
		return
	}
	if !j.limit.Allow() {
		j.dropped++
		return
	}
	j.recent.Add(key, time.Now())
	attempt.Dropped, j.dropped = j.dropped, 0
	j.write(attempt)
}

func (j *journal) tellCount() {
	j.mu.Lock()
	defer j.mu.Unlock()
	_ = j.out.Encode(network.Report{Blocked: j.blocked})
	j.blocked = 0
}

// flush accounts for the attempts that no later record has.
func (j *journal) flush() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.dropped > 0 {
		j.write(network.Attempt{Action: network.Unrecorded, Dropped: j.dropped})
		j.dropped = 0
	}
}

func (j *journal) write(attempt network.Attempt) {
	if !j.isReady {
		j.held = append(j.held, attempt)
		return
	}
	_ = j.out.Encode(network.Report{Attempt: &attempt}) // the shim may be gone
}
