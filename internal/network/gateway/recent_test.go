package gateway

import (
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnAnswerIsUsedAgainForASecondAtMost(t *testing.T) {
	now, q := time.Now(), asking{Question: dns.Question{Name: "site.test.", Qtype: dns.TypeA}}
	for name, c := range map[string]struct {
		record string
		code   int
		kept   bool
	}{
		"an address":         {"site.test. 1 A 203.0.113.10", dns.RcodeSuccess, true},
		"a TTL of zero":      {"site.test. 0 A 203.0.113.10", dns.RcodeSuccess, false},
		"an alias to no one": {"site.test. 60 CNAME gone.test.", dns.RcodeNameError, false},
	} {
		record, err := dns.NewRR(c.record)
		require.NoError(t, err)
		recent := newRecentAnswers()
		recent.add(q, &dns.Msg{MsgHdr: dns.MsgHdr{Rcode: c.code}, Answer: []dns.RR{record}}, now)
		assert.Equal(t, c.kept, recent.get(q, now.Add(999*time.Millisecond)) != nil, name)
		assert.Nil(t, recent.get(q, now.Add(time.Second)), name)
		assert.Nil(t, recent.get(asking{q.Question, true}, now), name)
	}
}
