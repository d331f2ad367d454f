package gateway

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"github.com/bulkhead-runtime/bulkhead/internal/listen"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// maxConcurrentQueries bounds the queries in progress, and the connections to each TCP listener.
	maxConcurrentQueries = 256
	// ednsUDPSize is the EDNS0 payload size. It avoids fragmentation on any ordinary link.
	ednsUDPSize = 1232

	// These bound the work that one upstream answer can cause.
	maxCNAMEChain         = 16
	maxAddressesPerAnswer = 256
)

// forwardedTypes are the query types that go upstream under an allow-list. HTTPS records are left out, because they
// would lead clients to use QUIC, and to hide the SNI with Encrypted Client Hello.
var forwardedTypes = []uint16{
	dns.TypeA, dns.TypeAAAA, dns.TypeCNAME, dns.TypeMX, dns.TypeNS, dns.TypeSOA, dns.TypeSRV, dns.TypeTXT,
}

// resolver is the DNS server that answers all of the sandbox's queries.
type resolver struct {
	*gateway
	upstreams []upstream
	cache     *dnsCache
	// inProgress is a semaphore with a slot for each query that is being answered.
	inProgress chan struct{}
}

func newResolver(g *gateway, upstreams []upstream) *resolver {
	return &resolver{
		gateway:    g,
		upstreams:  upstreams,
		cache:      newDNSCache(),
		inProgress: make(chan struct{}, maxConcurrentQueries),
	}
}

// listen serves DNS over UDP and TCP on one of the gateway's addresses.
func (r *resolver) listen(address netip.Addr) error {
	for _, port := range []uint16{dnsPort, redirectedDNSPort} {
		endpoint := netip.AddrPortFrom(address, port).String()
		handler := r.handler(port == redirectedDNSPort)

		udpConn, err := net.ListenPacket("udp", endpoint)
		if err != nil {
			return err
		}
		udpServer := &dns.Server{PacketConn: udpConn, Handler: handler, UDPSize: ednsUDPSize}
		r.supervise("serve DNS", udpServer.ActivateAndServe)

		listener, err := net.Listen("tcp", endpoint)
		if err != nil {
			return err
		}
		listener = netutil.LimitListener(listen.Retrying(listener), maxConcurrentQueries)
		tcpServer := &dns.Server{Listener: listener, Handler: handler}
		r.supervise("serve DNS over TCP", tcpServer.ActivateAndServe)
	}
	return nil
}

// handler returns the handler for one port. redirected is whether its queries were addressed to another server.
func (r *resolver) handler(redirected bool) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		select {
		case r.inProgress <- struct{}{}:
			defer func() { <-r.inProgress }()
		default:
			return // The query is dropped, and the client will retry.
		}

		reply := r.answer(query, redirected)
		reply.Compress = true
		reply.RecursionAvailable = true

		maxSize := dns.MinMsgSize
		if edns := query.IsEdns0(); edns != nil {
			maxSize = min(int(edns.UDPSize()), ednsUDPSize)
			reply.SetEdns0(ednsUDPSize, false)
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(maxSize)
		}
		_ = w.WriteMsg(reply)
	}
}

// answer returns the reply to one of the sandbox's queries.
func (r *resolver) answer(query *dns.Msg, redirected bool) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	if len(query.Question) != 1 || query.Opcode != dns.OpcodeQuery || query.Question[0].Qclass != dns.ClassINET {
		return reply.SetRcode(query, dns.RcodeRefused)
	}
	queryType := query.Question[0].Qtype
	name := strings.TrimSuffix(strings.ToLower(query.Question[0].Name), ".")

	if r.Enforced == policy.EgressAllowlist {
		if !policy.IsHostName(name) || !r.egress.listsName(name) {
			r.reportBlockedQuery(name, queryType)
			// NXDOMAIN is the only code that makes every client go on to its next search domain.
			return reply.SetRcode(query, dns.RcodeNameError)
		}
		if !slices.Contains(forwardedTypes, queryType) {
			return reply
		}
	}

	// The upstream query is a new message, so the sandbox cannot leak data in the ID, flags, options or letter case.
	upstreamQuery := new(dns.Msg).SetQuestion(dns.Fqdn(name), queryType).SetEdns0(ednsUDPSize, false)
	answer := r.queryUpstreams(upstreamQuery, redirected)
	if answer == nil {
		return reply.SetRcode(query, dns.RcodeServerFailure)
	}

	if policy.IsHostName(name) {
		addresses, ttl := addressesIn(answer, dns.Fqdn(name))
		if err := r.names.record(name, addresses, ttl); err != nil {
			r.fail("add a name's addresses to the allow set", err)
		}
	}

	reply.Rcode = answer.Rcode
	reply.Answer = answer.Answer
	reply.Ns = answer.Ns
	return reply
}

// reportBlockedQuery reports a query for a name that is not allowed. It leaves out the queries that resolver libraries
// make of their own accord: reverse lookups, and a complete name with a search domain appended.
func (r *resolver) reportBlockedQuery(name string, queryType uint16) {
	if queryType == dns.TypePTR {
		return
	}
	if r.isSearchExpansion(name) && !r.isShortNameInSearchDomain(name) {
		return
	}

	attempt := network.Attempt{Action: network.Blocked, Protocol: "dns", Name: name}
	if policy.IsHostName(name) {
		attempt.Allow = []string{name}
	}
	r.reporter.report(attempt)
}

// isSearchExpansion reports whether name is a search domain appended to a name that has a dot or is allowed, such as
// pypi.org.svc.cluster.local.
func (r *resolver) isSearchExpansion(name string) bool {
	for _, domain := range r.Conf.Search {
		original, ok := strings.CutSuffix(name, "."+strings.TrimSuffix(domain, "."))
		if ok && (strings.Contains(original, ".") || r.egress.listsName(original)) {
			return true
		}
	}
	return false
}

// isShortNameInSearchDomain reports whether name is one label, which is not itself allowed, under a search domain.
// That is how a workload looks up a Kubernetes service: db.default.svc.cluster.local.
func (r *resolver) isShortNameInSearchDomain(name string) bool {
	label, domain, _ := strings.Cut(name, ".")
	return slices.Contains(r.Conf.Search, domain) && !r.egress.listsName(label)
}

// queryUpstreams tries each upstream in turn, and returns the first answer that can be trusted, or nil.
func (r *resolver) queryUpstreams(query *dns.Msg, redirected bool) *dns.Msg {
	key := dnsCacheKey{question: query.Question[0], redirected: redirected}
	if answer := r.cache.get(key, time.Now()); answer != nil {
		return answer
	}

	for _, server := range r.upstreams {
		// On runc, Docker's DNS server runs in the same network stack as the workload.
		sharedWithWorkload := r.SharedStack && server.address.Addr() == network.DockerResolver
		if sharedWithWorkload && redirected {
			continue // This may be a query that the server itself has forwarded, which would loop.
		}

		answer, err := server.exchange(query)
		if err != nil || (answer.Rcode != dns.RcodeSuccess && answer.Rcode != dns.RcodeNameError) {
			continue
		}
		// A workload with raw sockets can forge that server's answers, so they must not add to the allow set.
		if sharedWithWorkload && r.wouldExtendAllowSet(answer, key.question.Name) {
			continue
		}

		r.cache.add(key, answer, time.Now())
		return answer
	}
	return nil
}

func (r *resolver) wouldExtendAllowSet(answer *dns.Msg, name string) bool {
	addresses, _ := addressesIn(answer, name)
	return r.Enforced == policy.EgressAllowlist && slices.ContainsFunc(addresses, r.egress.isPublic)
}

// addressesIn follows the CNAME chain from name. It returns the addresses that it finds and the shortest TTL on the way.
// Records for other names are ignored.
func addressesIn(answer *dns.Msg, name string) (addresses []netip.Addr, ttl time.Duration) {
	ttl = maxTTL
	for range maxCNAMEChain {
		target := ""
		for _, record := range answer.Answer {
			if !strings.EqualFold(record.Header().Name, name) {
				continue
			}
			switch record := record.(type) {
			case *dns.A:
				addresses = append(addresses, netns.Address(record.A))
			case *dns.AAAA:
				addresses = append(addresses, netns.Address(record.AAAA))
			case *dns.CNAME:
				target = record.Target
			default:
				continue
			}
			ttl = min(ttl, time.Duration(record.Header().Ttl)*time.Second)
		}
		if target == "" {
			break
		}
		name = target
	}

	addresses = slices.DeleteFunc(addresses, func(address netip.Addr) bool { return !address.IsValid() })
	return addresses[:min(len(addresses), maxAddressesPerAnswer)], ttl
}
