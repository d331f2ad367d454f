package proxy

import (
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDNSCacheNeverOutlivesATTL(t *testing.T) {
	now := time.Now()
	question := dns.Question{Name: "site.test.", Qtype: dns.TypeA}
	key := dnsCacheKey{question: question}

	for name, tc := range map[string]struct {
		record string
		rcode  int
		cached bool
	}{
		"address":        {"site.test. 1 A 203.0.113.10", dns.RcodeSuccess, true},
		"TTL of zero":    {"site.test. 0 A 203.0.113.10", dns.RcodeSuccess, false},
		"dangling CNAME": {"site.test. 60 CNAME gone.test.", dns.RcodeNameError, false},
	} {
		record, err := dns.NewRR(tc.record)
		require.NoError(t, err)
		cache := newDNSCache()
		cache.add(key, &dns.Msg{MsgHdr: dns.MsgHdr{Rcode: tc.rcode}, Answer: []dns.RR{record}}, now, maxCacheLifetime)

		assert.Equal(t, tc.cached, cache.get(key, now.Add(999*time.Millisecond)) != nil, name)
		assert.Nil(t, cache.get(key, now.Add(time.Second)), name)
		assert.Nil(t, cache.get(dnsCacheKey{question: question, redirected: true}, now), name)
	}
}

func TestDNSCacheCountsTTLsDown(t *testing.T) {
	now := time.Now()
	record, err := dns.NewRR("site.test. 300 A 203.0.113.10")
	require.NoError(t, err)
	cache := newDNSCache()
	cache.add(dnsCacheKey{}, &dns.Msg{Answer: []dns.RR{record}}, now, maxCacheLifetime)

	assert.EqualValues(t, 290, cache.get(dnsCacheKey{}, now.Add(10*time.Second)).Answer[0].Header().Ttl)
	assert.EqualValues(t, 280, cache.get(dnsCacheKey{}, now.Add(20*time.Second)).Answer[0].Header().Ttl)
	assert.Nil(t, cache.get(dnsCacheKey{}, now.Add(maxCacheLifetime)))
}
