package proxy

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// These bound the work that one upstream answer can cause.
const (
	maxCNAMEChain         = 16
	maxAddressesPerAnswer = 256
)

// forwardedTypes are the query types that go upstream where names are checked. HTTPS records are left out, because they
// would lead clients to use QUIC, and to hide the SNI with Encrypted Client Hello.
var forwardedTypes = []uint16{
	dns.TypeA, dns.TypeAAAA, dns.TypeCNAME, dns.TypeMX, dns.TypeNS, dns.TypeSOA, dns.TypeSRV, dns.TypeTXT,
}

// servicePrefixes are put before a server's name by apt and gRPC, in queries that they make unasked and do without.
var servicePrefixes = []string{"_http._tcp.", "_https._tcp.", "_grpclb._tcp.", "_grpc_config."}

// resolver is the DNS server that answers all of the sandbox's queries.
type resolver struct {
	*proxy
	cache     *dnsCache
	synthetic *syntheticTable
	// sockets has each inherited socket by its descriptor.
	sockets              map[int]*resolverSocket
	queries, connections waitingRoom
}

func newResolver(p *proxy) *resolver {
	return &resolver{
		proxy:       p,
		cache:       newDNSCache(),
		synthetic:   newSyntheticTable(netns.HasIPv4(p.config.Sandbox)),
		sockets:     map[int]*resolverSocket{},
		queries:     waitingRoom{size: maxQueries},
		connections: waitingRoom{size: maxDNSConnections},
	}
}

// answer fills in the reply to one of the sandbox's queries. redirected is whether it was addressed to another server.
func (r *resolver) answer(query, reply *dns.Msg, redirected bool) {
	if len(query.Question) != 1 || query.Opcode != dns.OpcodeQuery || query.Question[0].Qclass != dns.ClassINET {
		reply.Rcode = dns.RcodeRefused
		return
	}
	queryType := query.Question[0].Qtype
	name := strings.TrimSuffix(strings.ToLower(query.Question[0].Name), ".")

	if r.interceptor != nil {
		r.interceptor.CheckQuery(name)
	}
	s := r.current.Load()
	if verdict := s.Lookup(s.Enforced, name); !verdict.Allowed {
		r.reportBlockedQuery(s, name, queryType, verdict)
		setBlocked(reply)
		return
	}
	if (s.Enforced == policy.EgressAllowlist || s.Learn) && !slices.Contains(forwardedTypes, queryType) {
		return
	}

	isAddressQuery := queryType == dns.TypeA || queryType == dns.TypeAAAA
	if !isAddressQuery || !r.answerForProxy(s, name, reply, redirected) {
		r.forward(name, reply, redirected)
	}
	if s.Learn && len(reply.Answer) > 0 {
		r.reportLearnedName(s, name)
	}
}

// setBlocked answers NXDOMAIN, which is the only code that makes every client go on to its next search domain. If the
// client can read one, an Extended DNS Error (RFC 8914) tells that apart from a name that does not exist.
func setBlocked(reply *dns.Msg) {
	reply.Rcode = dns.RcodeNameError
	if edns := reply.IsEdns0(); edns != nil {
		edns.Option = append(edns.Option, &dns.EDNS0_EDE{
			InfoCode:  dns.ExtendedErrorCodeBlocked,
			ExtraText: "bulkhead: the egress policy does not allow this name",
		})
	}
}

// forward fills in the reply from the upstream servers' answer.
func (r *resolver) forward(name string, reply *dns.Msg, redirected bool) {
	answer := r.queryUpstreams(context.Background(), name, reply.Question[0].Qtype, redirected)
	if answer == nil {
		reply.Rcode = dns.RcodeServerFailure
		return
	}

	if policy.IsHostName(name) {
		r.remember(name, addressesIn(answer, dns.Fqdn(name)))
	}
	reply.Rcode = answer.Rcode
	reply.Answer = answer.Answer
	reply.Ns = answer.Ns
}

func (r *resolver) remember(name string, addresses []netip.Addr) {
	if r.names.record(name, addresses) && r.config.ReportNames {
		r.reporter.resolved(name, addresses)
	}
}

// reportBlockedQuery reports a query for a name that is not allowed. It leaves out the queries that clients make of their
// own accord: reverse lookups, a server's service records, and a complete name with a search domain appended.
func (r *resolver) reportBlockedQuery(s *settings, name string, queryType uint16, verdict egress.Verdict) {
	isService := slices.ContainsFunc(servicePrefixes, func(prefix string) bool {
		server, ok := strings.CutPrefix(name, prefix)
		return ok && s.lists(server)
	})
	if queryType == dns.TypePTR || isService {
		return
	}
	if r.isSearchExpansion(s, name) && !r.isShortNameInSearchDomain(s, name) {
		return
	}
	r.reporter.report(describeBlocked(network.Attempt{Protocol: "dns", Name: name}, verdict))
}

// reportLearnedName records a name that has resolved, since a run may need a name that it never connects to. The entry for
// port 53 lets a name resolve and allows nothing else, because the proxy answers whatever is sent to that port.
func (r *resolver) reportLearnedName(s *settings, name string) {
	if !policy.IsHostName(name) {
		return
	}
	attempt := network.Attempt{Action: network.Allowed, Protocol: "dns", Name: name}
	if verdict := s.Lookup(s.Watched, name); verdict.Allowed {
		attempt = withEntries(attempt, verdict)
	} else {
		attempt.Action = network.WouldBlock
		attempt.Allow = []string{egress.Target{Name: name, Port: DNSPort}.NameEntry()}
	}
	r.reporter.report(attempt)
}

// cutSearchDomain returns what precedes each search domain that name ends in.
func (r *resolver) cutSearchDomain(name string) (originals []string) {
	for _, domain := range r.config.Search {
		if original, ok := strings.CutSuffix(name, "."+strings.TrimSuffix(domain, ".")); ok {
			originals = append(originals, original)
		}
	}
	return originals
}

// isSearchExpansion reports whether name is a search domain appended to a name that has a dot or is listed, such as
// pypi.org.svc.cluster.local.
func (r *resolver) isSearchExpansion(s *settings, name string) bool {
	return slices.ContainsFunc(r.cutSearchDomain(name), func(original string) bool {
		return strings.Contains(original, ".") || s.lists(original)
	})
}

// isShortNameInSearchDomain reports whether name is one label, which is not itself listed, under a search domain.
// That is how a workload looks up a Kubernetes service: db.default.svc.cluster.local.
func (r *resolver) isShortNameInSearchDomain(s *settings, name string) bool {
	label, domain, _ := strings.Cut(name, ".")
	return slices.Contains(r.config.Search, domain) && !s.lists(label)
}

// lists reports whether an entry allows a name on any port.
func (s *settings) lists(name string) bool {
	return s.Lookup(policy.EgressAllowlist, name).Allowed
}

// addressesIn follows the CNAME chain from name. It returns the addresses that it finds, and ignores records for other names.
func addressesIn(answer *dns.Msg, name string) []netip.Addr {
	var addresses []netip.Addr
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
			}
		}
		if target == "" {
			break
		}
		name = target
	}

	addresses = slices.DeleteFunc(addresses, func(address netip.Addr) bool { return !address.IsValid() })
	return addresses[:min(len(addresses), maxAddressesPerAnswer)]
}
