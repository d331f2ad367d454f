package gateway

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/miekg/dns"
)

const (
	// dnsCacheLifetime is the smallest TTL above zero, so the cache never outlives a record and need not adjust TTLs.
	dnsCacheLifetime = time.Second
	dnsCacheSize     = 64
)

// dnsCacheKey has all that an answer depends on.
type dnsCacheKey struct {
	question dns.Question
	// redirected affects which upstreams are asked.
	redirected bool
}

type dnsCacheEntry struct {
	answer *dns.Msg
	expiry time.Time
}

// dnsCache keeps upstream answers briefly, so that a burst of connections to one name causes one upstream query.
type dnsCache struct {
	mu      sync.Mutex
	entries *simplelru.LRU[dnsCacheKey, dnsCacheEntry]
}

func newDNSCache() *dnsCache {
	entries, _ := simplelru.NewLRU[dnsCacheKey, dnsCacheEntry](dnsCacheSize, nil) // Only a size below 1 fails.
	return &dnsCache{entries: entries}
}

// get returns a copy of a cached answer, or nil.
func (c *dnsCache) get(key dnsCacheKey, now time.Time) *dns.Msg {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry, ok := c.entries.Get(key); ok && now.Before(entry.expiry) {
		return entry.answer.Copy()
	}
	return nil
}

// add stores a copy of an answer, if it may be cached.
func (c *dnsCache) add(key dnsCacheKey, answer *dns.Msg, now time.Time) {
	if !isCacheable(answer) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Add(key, dnsCacheEntry{answer: answer.Copy(), expiry: now.Add(dnsCacheLifetime)})
}

// isCacheable rules out large answers, a TTL of 0, and NXDOMAIN. A name that does not exist may be about to, if it
// belongs to a container that is starting.
func isCacheable(answer *dns.Msg) bool {
	if answer.Rcode != dns.RcodeSuccess || answer.Len() > ednsUDPSize {
		return false
	}
	hasZeroTTL := func(record dns.RR) bool { return record.Header().Ttl == 0 }
	return !slices.ContainsFunc(answer.Answer, hasZeroTTL) && !slices.ContainsFunc(answer.Ns, hasZeroTTL)
}
