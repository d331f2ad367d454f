package proxy

import (
	"net"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startUpstream runs a DNS server that answers every query with the given records. The channel receives its queries.
func startUpstream(t *testing.T, records ...string) (upstream, chan *dns.Msg) {
	var answer []dns.RR
	for _, text := range records {
		record, err := dns.NewRR(text)
		require.NoError(t, err)
		answer = append(answer, record)
	}

	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })

	queries := make(chan *dns.Msg, 8)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		queries <- query
		reply := new(dns.Msg).SetReply(query)
		reply.Answer = answer
		_ = w.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, conn, handler) }()
	return upstream{address: conn.LocalAddr().(*net.UDPAddr).AddrPort()}, queries
}

func TestOnlyAnAllowedNameIsSentUpstream(t *testing.T) {
	server, upstreamQueries := startUpstream(t,
		"site.test. 7 CNAME edge.test.",
		"edge.test. 60 A 203.0.113.1",
		"unrelated.test. A 203.0.113.9",
	)
	set := fakeAllowSet{}
	r := newResolver(newTestGateway(set), []upstream{server})

	// The gateway answers these itself.
	reply := r.answer(new(dns.Msg).SetQuestion("secret.site.test.", dns.TypeA), false)
	assert.Equal(t, dns.RcodeNameError, reply.Rcode)
	reply = r.answer(new(dns.Msg).SetQuestion("site.test.", dns.TypeHTTPS), false)
	assert.Empty(t, reply.Answer)

	// This query carries data in its letter case, its EDNS0 size and flags, and an option.
	query := new(dns.Msg).SetQuestion("SiTe.tESt.", dns.TypeA).SetEdns0(4000, true)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte("secret")}}
	reply = r.answer(query, false)
	assert.Equal(t, query.Question, reply.Question)

	require.Len(t, upstreamQueries, 1)
	got := <-upstreamQueries
	want := new(dns.Msg).SetQuestion("site.test.", dns.TypeA).SetEdns0(ednsUDPSize, false)
	want.Id = got.Id
	assert.Equal(t, want.String(), got.String())

	// Only the address at the end of the CNAME chain is allowed, for the shortest TTL in the chain.
	assert.Equal(t, "[203.0.113.1:443]", set.String())
	_, ttl := addressesIn(reply, "site.test.")
	assert.Equal(t, 7*time.Second, ttl)
}
