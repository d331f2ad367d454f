package gateway

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/miekg/dns"
)

// An answer is used again for a second, the least that a TTL can be, so a burst of connections asks once.
const (
	recentFor = time.Second
	maxRecent = 64
)

// asking is what an answer depends on.
type asking struct {
	dns.Question
	diverted bool
}

type recentAnswer struct {
	*dns.Msg
	until time.Time
}

// recentAnswers has what the upstream resolvers have just said.
type recentAnswers struct {
	mu      sync.Mutex
	answers *simplelru.LRU[asking, recentAnswer]
}

func newRecentAnswers() *recentAnswers {
	answers, _ := simplelru.NewLRU[asking, recentAnswer](maxRecent, nil) // only a size of zero fails
	return &recentAnswers{answers: answers}
}

// get returns a copy, or nil.
func (r *recentAnswers) get(q asking, now time.Time) *dns.Msg {
	r.mu.Lock()
	defer r.mu.Unlock()
	if answer, found := r.answers.Get(q); found && now.Before(answer.until) {
		return answer.Copy()
	}
	return nil
}

// add leaves out a name that does not exist, since a neighbour that is starting may be about to have it.
func (r *recentAnswers) add(q asking, answer *dns.Msg, now time.Time) {
	fleeting := func(record dns.RR) bool { return record.Header().Ttl == 0 }
	if answer.Rcode != dns.RcodeSuccess || answer.Len() > udpSize || slices.ContainsFunc(slices.Concat(answer.Answer, answer.Ns), fleeting) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answers.Add(q, recentAnswer{answer.Copy(), now.Add(recentFor)})
}
