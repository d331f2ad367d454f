package proxy

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestOnlyAnAllowedNameIsSentUpstream(t *testing.T) {
	server, upstreamQueries := startUpstream(t,
		"site.test. 7 CNAME edge.test.",
		"edge.test. 60 A 203.0.113.1",
		"unrelated.test. A 203.0.113.9",
	)
	p, _ := newTestProxy(testRules(t), server)

	// The proxy answers these itself.
	reply := ask(t, p, new(dns.Msg).SetQuestion("secret.site.test.", dns.TypeA).SetEdns0(ednsUDPSize, false))
	assert.Equal(t, dns.RcodeNameError, reply.Rcode)
	assert.Equal(t, dns.ExtendedErrorCodeBlocked, reply.IsEdns0().Option[0].(*dns.EDNS0_EDE).InfoCode)
	assert.Empty(t, ask(t, p, new(dns.Msg).SetQuestion("site.test.", dns.TypeHTTPS)).Answer)

	// This query carries data in its letter case, its EDNS0 size and flags, and an option.
	query := new(dns.Msg).SetQuestion("SiTe.tESt.", dns.TypeA).SetEdns0(4000, true)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte("secret")}}
	assert.Equal(t, query.Question, ask(t, p, query).Question)

	require.Len(t, upstreamQueries, 1)
	got := <-upstreamQueries
	want := new(dns.Msg).SetQuestion("site.test.", dns.TypeA).SetEdns0(ednsUDPSize, false)
	want.Id = got.Id
	assert.Equal(t, want.String(), got.String())

	// Only the address at the end of the CNAME chain belongs to the name.
	assert.Equal(t, []string{"site.test"}, p.names.namesOf(netip.MustParseAddr("203.0.113.1")))
	assert.Empty(t, p.names.namesOf(netip.MustParseAddr("203.0.113.9")))
}

func TestQueriesThatClientsMakeUnaskedAreNotRecorded(t *testing.T) {
	p, log := newTestProxy(testRules(t))
	for _, name := range []string{"site.test.svc.test", "_http._tcp.site.test", "_grpc_config.site.test"} {
		assert.Empty(t, resolve(t, p, name))
	}
	assert.Empty(t, log.attempts())

	for _, name := range []string{"db.svc.test", "_http._tcp.other.test", "_mongodb._tcp.site.test"} {
		resolve(t, p, name)
	}
	assert.Len(t, log.attempts(), 3)
}

func TestASilentServerDoesNotHoldUpTheNext(t *testing.T) {
	const found, missing, failed = dns.RcodeSuccess, dns.RcodeNameError, -1
	type server struct {
		delay time.Duration
		rcode int
	}
	silent := server{upstreamTimeout, failed}
	for name, tc := range map[string]struct {
		servers []server
		winner  uint16
		took    time.Duration
	}{
		"the first answers":  {[]server{{0, missing}, {0, found}}, 0, 0},
		"it fails":           {[]server{{0, failed}, {0, found}}, 1, 0},
		"two are silent":     {[]server{silent, silent, {0, found}}, 2, 2 * nextServerDelay},
		"only it knows":      {[]server{{2 * time.Second, found}, {0, missing}}, 0, 2 * time.Second},
		"it never says more": {[]server{silent, {0, missing}}, 1, upstreamTimeout},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			answer := firstAnswer(len(tc.servers), func(i int) *dns.Msg {
				time.Sleep(tc.servers[i].delay)
				if tc.servers[i].rcode == failed {
					return nil
				}
				return &dns.Msg{MsgHdr: dns.MsgHdr{Id: uint16(i), Rcode: tc.servers[i].rcode}}
			})
			assert.Equal(t, tc.winner, answer.Id, name)
			assert.Equal(t, tc.took, time.Since(began), name)
			time.Sleep(lastTimeout)
		})
	}
}

func TestTheOldestTaskMakesRoomForANewOne(t *testing.T) {
	room := waitingRoom{size: 2}
	var ended []int
	join := func(i int) func() { return room.join(func() { ended = append(ended, i) }) }

	leaveFirst := join(1)
	join(2)
	leaveThird := join(3)
	leaveFirst()
	leaveThird()
	join(4)
	assert.Equal(t, []int{1}, ended)
}

func TestNamesGetSyntheticAddressesUnderAProxy(t *testing.T) {
	server, _ := startUpstream(t, "inside.test. A 10.9.0.5", "direct.test. A 203.0.113.2", "near.test. A 10.0.5.5")
	rules := testRules(t)
	rules.Enforced = policy.EgressPublic
	rules.Watched = policy.EgressPublic
	rules.Proxy = entries(t, "proxy.test:3128")[0]
	rules.NoProxy = entries(t, "direct.test", "10.0.5.0/24")
	p, _ := newTestProxy(rules, server)
	verdictFor := func(name string) egress.Verdict {
		found := resolve(t, p, name)
		require.Len(t, found, 1)
		require.True(t, Synthetic4.Contains(found[0]), found)
		d, verdict := p.decide(p.current.Load(), remote{unix.IPPROTO_TCP, netip.AddrPortFrom(found[0], 443)})
		require.Equal(t, name, d.name)
		return verdict
	}

	assert.True(t, verdictFor("outside.test").Allowed, "it need not resolve")
	assert.Equal(t, []string{"inside.test:443"}, verdictFor("inside.test").AllowPrivate, "if it does, its address is checked")
	assert.Equal(t, resolve(t, p, "outside.test"), resolve(t, p, "outside.test"))
	assert.Equal(t, addresses("203.0.113.2"), resolve(t, p, "direct.test"))
	assert.Equal(t, addresses("10.0.5.5"), resolve(t, p, "near.test"))
	assert.Empty(t, resolve(t, p, "outside.test.svc.test"), "the client must go on to its next search domain")
}

func FuzzQuery(f *testing.F) {
	for _, name := range []string{"site.test.", "a.wild.test.svc.test.", "_http._tcp.site.test.", "."} {
		packed, err := new(dns.Msg).SetQuestion(name, dns.TypeA).SetEdns0(ednsUDPSize, false).Pack()
		require.NoError(f, err)
		f.Add(packed)
	}
	rules := testRules(f)
	f.Fuzz(func(t *testing.T, packed []byte) {
		query := new(dns.Msg)
		if query.Unpack(packed) != nil {
			return
		}
		p, _ := newTestProxy(rules)
		reply := ask(t, p, query)
		require.Equal(t, query.Id, reply.Id)
		require.Empty(t, reply.Answer, "there is no upstream server")
	})
}
