package proxy

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// reportLog collects what a reporter sends.
type reportLog struct {
	mu      sync.Mutex
	reports []network.Report
}

func (l *reportLog) send(report network.Report) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reports = append(l.reports, report)
	return nil
}

func (l *reportLog) attempts() (attempts []network.Attempt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, report := range l.reports {
		if report.Attempt != nil {
			attempts = append(attempts, *report.Attempt)
		}
	}
	return attempts
}

func entries(t testing.TB, texts ...string) []policy.Destination {
	var list []policy.Destination
	for _, text := range texts {
		destination, err := policy.ParseDestination(text)
		require.NoError(t, err)
		list = append(list, destination)
	}
	return list
}

func addresses(texts ...string) []netip.Addr {
	var list []netip.Addr
	for _, text := range texts {
		list = append(list, netip.MustParseAddr(text))
	}
	return list
}

func testRules(t testing.TB) egress.Rules {
	return egress.Rules{Enforced: policy.EgressAllowlist, Network: policy.Network{
		Watched: policy.EgressAllowlist,
		Allow:   entries(t, "site.test:443", "*.wild.test", "10.0.5.0/24:5432"),
	}}
}

// newTestProxy returns a proxy that has opened no socket.
func newTestProxy(rules egress.Rules, resolvers ...Resolver) (*proxy, *reportLog) {
	sandbox := []netip.Prefix{netip.MustParsePrefix("198.51.100.7/24")}
	config := Config{
		Settings: Settings{Rules: rules, Scope: egress.NewScope(nil, sandbox), Resolvers: resolvers},
		Sandbox:  sandbox,
		Search:   []string{"svc.test"},
	}
	log := &reportLog{}
	return newProxy(config, log.send), log
}

// startUpstream runs a DNS server that answers with all of its records if one has the query's name and type, or is an alias
// of that name. The channel receives its first queries.
func startUpstream(t *testing.T, records ...string) (Resolver, chan *dns.Msg) {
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
		select {
		case queries <- query:
		default:
		}
		question := query.Question[0]
		reply := new(dns.Msg).SetRcode(query, dns.RcodeNameError)
		if slices.ContainsFunc(answer, func(record dns.RR) bool {
			header := record.Header()
			return header.Name == question.Name && (header.Rrtype == question.Qtype || header.Rrtype == dns.TypeCNAME)
		}) {
			reply.Rcode = dns.RcodeSuccess
			reply.Answer = answer
		}
		_ = w.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, conn, handler) }()
	return Resolver{Address: conn.LocalAddr().(*net.UDPAddr).AddrPort()}, queries
}

func ask(t *testing.T, p *proxy, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg)
	require.NoError(t, reply.Unpack(p.resolver.respond(query, false, dns.MaxMsgSize)))
	return reply
}

func resolve(t *testing.T, p *proxy, name string) []netip.Addr {
	return addressesIn(ask(t, p, new(dns.Msg).SetQuestion(name+".", dns.TypeA)), name+".")
}
