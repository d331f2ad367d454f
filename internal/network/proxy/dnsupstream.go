package proxy

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const upstreamTimeout = 3 * time.Second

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

// queryUpstreams tries each upstream in turn, and returns the first answer that can be trusted, or nil.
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
	distrusted := false
	for _, server := range s.resolvers {
		if server.Shared && redirected {
			continue // This may be a query that the server itself has forwarded, which would loop.
		}
		answer, err := r.exchange(ctx, server, query)
		if err != nil || (answer.Rcode != dns.RcodeSuccess && answer.Rcode != dns.RcodeNameError) {
			continue
		}

		addresses := addressesIn(answer, question.Name)
		needsTrust := func(address netip.Addr) bool { return r.needsTrust(s, name, address) }
		if server.Shared && slices.ContainsFunc(addresses, needsTrust) {
			distrusted = true
			continue
		}
		lifetime := briefCacheLifetime
		if len(addresses) > 0 && !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return !s.IsPublic(a) }) {
			lifetime = maxCacheLifetime
		}
		r.cache.add(key, answer, time.Now(), lifetime)
		return answer
	}

	if distrusted {
		r.reporter.report(network.Attempt{Action: network.Failed, Protocol: "dns", Name: name, Detail: distrustDetail})
	}
	return nil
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
	ctx, cancel := context.WithTimeout(ctx, upstreamTimeout)
	defer cancel()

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

	client := dns.Client{Timeout: upstreamTimeout}
	answer, _, err := client.ExchangeWithConn(query, &dns.Conn{Conn: conn})
	return answer, err
}
