package proxy

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// upstreamTimeout is how long a server gets to answer. The last one gets lastTimeout, which outlasts a client's patience.
	upstreamTimeout = 3 * time.Second
	lastTimeout     = 10 * time.Second
	// nextServerDelay is how long a server may stay silent before the next one is asked too.
	nextServerDelay = 700 * time.Millisecond
)

// lookUp returns a name's IPv4 addresses, followed by its IPv6 ones. It returns none if the name does not resolve.
func (r *resolver) lookUp(ctx context.Context, name string) []netip.Addr {
	var found [2][]netip.Addr
	var queries sync.WaitGroup
	for i, queryType := range []uint16{dns.TypeA, dns.TypeAAAA} {
		queries.Go(func() {
			if answer := r.queryUpstreams(ctx, name, queryType, false); answer != nil {
				found[i] = addressesIn(answer, dns.Fqdn(name))
			}
		})
	}
	queries.Wait()
	return slices.Concat(found[:]...)
}

// queryUpstreams returns the first answer that can be trusted, or nil.
func (r *resolver) queryUpstreams(ctx context.Context, name string, queryType uint16, redirected bool) *dns.Msg {
	s := r.current.Load()
	question := dns.Question{Name: dns.Fqdn(name), Qtype: queryType, Qclass: dns.ClassINET}
	key := dnsCacheKey{question: question, redirected: redirected, settings: s}
	if answer := r.cache.get(key, time.Now()); answer != nil {
		return answer
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	leave := r.queries.join(cancel)
	defer leave()

	// The upstream query is a new message, so the sandbox cannot leak data in the ID, flags, options or letter case.
	query := new(dns.Msg).SetQuestion(question.Name, queryType).SetEdns0(ednsUDPSize, false)
	// A query to another server may be one that a shared server has itself forwarded, which would loop.
	servers := slices.DeleteFunc(slices.Clone(s.resolvers), func(server Resolver) bool { return server.Shared && redirected })

	var distrusted atomic.Bool
	answer := firstAnswer(len(servers), func(i int) *dns.Msg {
		timeout := upstreamTimeout
		if i == len(servers)-1 {
			timeout = lastTimeout
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()

		answer, err := r.exchange(ctx, servers[i], query.Copy())
		if err != nil || (answer.Rcode != dns.RcodeSuccess && answer.Rcode != dns.RcodeNameError) {
			return nil
		}
		needsTrust := func(address netip.Addr) bool { return r.needsTrust(s, name, address) }
		if servers[i].Shared && slices.ContainsFunc(addressesIn(answer, question.Name), needsTrust) {
			distrusted.Store(true)
			return nil
		}
		return answer
	})

	if answer != nil {
		r.cache.add(key, answer, time.Now(), cacheLifetime(s, addressesIn(answer, question.Name)))
	} else if distrusted.Load() {
		r.reporter.report(network.Attempt{Action: network.Failed, Protocol: "dns", Name: name, Detail: distrustDetail})
	}
	return answer
}

func cacheLifetime(s *settings, addresses []netip.Addr) time.Duration {
	if len(addresses) == 0 || slices.ContainsFunc(addresses, func(address netip.Addr) bool { return !s.IsPublic(address) }) {
		return briefCacheLifetime
	}
	return maxCacheLifetime
}

// firstAnswer asks servers in order, by their index. It asks the next one when the last has failed, or has been silent for
// nextServerDelay. It returns nil if all fail.
//
// NXDOMAIN waits for the earlier servers, since a slow one may be the only one that knows an internal name.
func firstAnswer(servers int, ask func(int) *dns.Msg) *dns.Msg {
	if servers == 0 {
		return nil
	}
	if servers == 1 {
		return ask(0)
	}

	own := make(chan *dns.Msg, 1)
	go func() { own <- ask(0) }()
	askLater := func() *dns.Msg { return firstAnswer(servers-1, func(i int) *dns.Msg { return ask(i + 1) }) }
	select {
	case answer := <-own:
		if answer != nil {
			return answer
		}
		return askLater()
	case <-time.After(nextServerDelay):
	}

	later := make(chan *dns.Msg, 1)
	go func() { later <- askLater() }()
	select {
	case answer := <-own:
		if answer != nil {
			return answer
		}
		return <-later
	case answer := <-later:
		if answer != nil && answer.Rcode == dns.RcodeSuccess {
			return answer
		}
		return cmp.Or(<-own, answer)
	}
}

const distrustDetail = "only Docker's resolver answered, and on runc it is believed only about the sandbox's own subnets; " +
	"set network.resolvers, or list the address"

// needsTrust reports whether a forged answer with an address could open it to the workload. One with raw sockets can
// forge the answers of a server in its own network stack.
//
// Only that server knows the other containers on the sandbox's subnets, so it is believed about those.
func (r *resolver) needsTrust(s *settings, name string, address netip.Addr) bool {
	switch {
	case s.Enforced == policy.EgressOpen, s.IsReserved(address), egress.AnyContains(r.config.Sandbox, address):
		return false
	case s.IsPublic(address):
		return s.Enforced == policy.EgressAllowlist
	default:
		return s.MayBePrivate(name)
	}
}

// exchange sends a query over UDP, and again over TCP if the answer was truncated.
func (r *resolver) exchange(ctx context.Context, server Resolver, query *dns.Msg) (answer *dns.Msg, err error) {
	tcpAddress := server.Address
	if server.Relay.IsValid() {
		tcpAddress = server.Relay
	}
	switch {
	case server.Socket != 0:
		answer, err = r.sockets[server.Socket].exchange(ctx, query)
	case server.Relay.IsValid():
		return exchangeOver(ctx, "tcp", tcpAddress, query)
	default:
		answer, err = exchangeOver(ctx, "udp", server.Address, query)
	}

	if err == nil && answer.Truncated {
		return exchangeOver(ctx, "tcp", tcpAddress, query)
	}
	return answer, err
}

// exchangeOver uses a new socket, whose random port makes the answer harder to forge.
func exchangeOver(ctx context.Context, protocol string, server netip.AddrPort, query *dns.Msg) (*dns.Msg, error) {
	conn, err := new(net.Dialer).DialContext(ctx, protocol, server.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	client := dns.Client{Timeout: lastTimeout}
	answer, _, err := client.ExchangeWithConn(query, &dns.Conn{Conn: conn})
	return answer, err
}
