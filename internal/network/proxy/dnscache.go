package proxy

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/miekg/dns"
)

const (
	dnsCacheSize = 256
	// maxCacheLifetime bounds how long an answer with public addresses is kept, whatever its TTL.
	maxCacheLifetime = 30 * time.Second
	// briefCacheLifetime is for other answers. Docker gives a container's address a TTL of ten minutes, and changes it when
	// the container restarts.
	briefCacheLifetime = time.Second
)

// dnsCacheKey has all that an answer depends on.
type dnsCacheKey struct {
	question dns.Question
	// redirected affects which upstreams are asked, and settings which of them there are and are trusted.
	redirected bool
	settings   *settings
}

type dnsCacheEntry struct {
	answer        *dns.Msg
	added, expiry time.Time
}

// dnsCache keeps upstream answers, so that most connections do not wait for two DNS servers in a row.
type dnsCache struct {
	mu      sync.Mutex
	entries *simplelru.LRU[dnsCacheKey, dnsCacheEntry]
}

func newDNSCache() *dnsCache {
	entries, _ := simplelru.NewLRU[dnsCacheKey, dnsCacheEntry](dnsCacheSize, nil) // Only a size below 1 fails.
	return &dnsCache{entries: entries}
}

// get returns a copy of a cached answer, with the time that it has spent in the cache taken off its TTLs, or nil.
func (c *dnsCache) get(key dnsCacheKey, now time.Time) *dns.Msg {
	c.mu.Lock()
	entry, ok := c.entries.Get(key)
	c.mu.Unlock()
	if !ok || !now.Before(entry.expiry) {
		return nil
	}

	answer := entry.answer.Copy()
	for _, record := range slices.Concat(answer.Answer, answer.Ns) {
		record.Header().Ttl -= uint32(now.Sub(entry.added).Seconds())
	}
	return answer
}

// add stores a copy of an answer until its shortest TTL runs out, but for at most lifetime.
//
// It leaves out large answers and NXDOMAIN. A name that does not exist may be about to, if it belongs to a container
// that is starting.
func (c *dnsCache) add(key dnsCacheKey, answer *dns.Msg, now time.Time, lifetime time.Duration) {
	for _, record := range slices.Concat(answer.Answer, answer.Ns) {
		lifetime = min(lifetime, time.Duration(record.Header().Ttl)*time.Second)
	}
	if lifetime == 0 || answer.Rcode != dns.RcodeSuccess || answer.Len() > ednsUDPSize {
		return
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Add(key, dnsCacheEntry{answer: answer.Copy(), added: now, expiry: now.Add(lifetime)})
}

// clear empties the cache, which would otherwise keep earlier settings in memory.
func (c *dnsCache) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries.Purge()
}
