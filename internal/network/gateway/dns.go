package gateway

import (
	"errors"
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
	maxQueries = 256
	// udpSize fits in one packet on any ordinary link.
	udpSize = 1232
)

// askedTypes go upstream under an allow-list. HTTPS records do not, since they
// would lead clients to QUIC, and to hiding the name in TLS.
var askedTypes = []uint16{dns.TypeA, dns.TypeAAAA, dns.TypeCNAME, dns.TypeMX, dns.TypeNS, dns.TypeSOA, dns.TypeSRV, dns.TypeTXT}

// resolver answers the sandbox's DNS.
type resolver struct {
	*gateway
	upstreams []upstream
	recent    *recentAnswers
	busy      chan struct{}
}

func newResolver(g *gateway, upstreams []upstream) *resolver {
	return &resolver{gateway: g, upstreams: upstreams, recent: newRecentAnswers(), busy: make(chan struct{}, maxQueries)}
}

func (r *resolver) listen(address netip.Addr) error {
	for _, port := range []uint16{dnsPort, divertedDNSPort} {
		at := netip.AddrPortFrom(address, port).String()
		packets, udpErr := net.ListenPacket("udp", at)
		streams, tcpErr := net.Listen("tcp", at)
		if err := errors.Join(udpErr, tcpErr); err != nil {
			return err
		}
		handler := r.handler(port == divertedDNSPort)
		r.run("serve DNS", (&dns.Server{PacketConn: packets, Handler: handler, UDPSize: udpSize}).ActivateAndServe)
		r.run("serve DNS over TCP", (&dns.Server{Listener: netutil.LimitListener(listen.Retrying(streams), maxQueries), Handler: handler}).ActivateAndServe)
	}
	return nil
}

func (r *resolver) handler(diverted bool) dns.HandlerFunc {
	return func(w dns.ResponseWriter, query *dns.Msg) {
		select {
		case r.busy <- struct{}{}:
			defer func() { <-r.busy }()
		default:
			return // the client asks again
		}
		reply := r.answer(query, diverted)
		reply.Compress, reply.RecursionAvailable = true, true
		size := dns.MinMsgSize
		if options := query.IsEdns0(); options != nil {
			size = min(int(options.UDPSize()), udpSize)
			reply.SetEdns0(udpSize, false)
		}
		if w.LocalAddr().Network() == "udp" {
			reply.Truncate(size)
		}
		_ = w.WriteMsg(reply)
	}
}

func (r *resolver) answer(query *dns.Msg, diverted bool) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	if len(query.Question) != 1 || query.Opcode != dns.OpcodeQuery || query.Question[0].Qclass != dns.ClassINET {
		return reply.SetRcode(query, dns.RcodeRefused)
	}
	question := query.Question[0]
	name := strings.TrimSuffix(strings.ToLower(question.Name), ".")
	if r.Enforced == policy.EgressAllowlist {
		if !policy.IsHostName(name) || len(r.rules.forName(name)) == 0 {
			r.noteRefused(name, question.Qtype)
			// Only this code makes every client go on to its next search domain.
			return reply.SetRcode(query, dns.RcodeNameError)
		}
		if !slices.Contains(askedTypes, question.Qtype) {
			return reply
		}
	}
	// A new message, so that no ID, flag, option or letter case of the sandbox's goes upstream.
	answer := r.ask(new(dns.Msg).SetQuestion(dns.Fqdn(name), question.Qtype).SetEdns0(udpSize, false), diverted)
	if answer == nil {
		return reply.SetRcode(query, dns.RcodeServerFailure)
	}
	if addresses, ttl := addressesIn(answer, dns.Fqdn(name)); policy.IsHostName(name) {
		if err := r.names.learn(name, addresses, ttl); err != nil {
			r.run("open a name's addresses", func() error { return err })
		}
	}
	reply.Rcode, reply.Answer, reply.Ns = answer.Rcode, answer.Answer, answer.Ns
	return reply
}

// noteRefused leaves out what clients ask on their own: reverse look-ups, and a full name under each search domain.
func (r *resolver) noteRefused(name string, kind uint16) {
	if kind == dns.TypePTR || slices.ContainsFunc(r.Conf.Search, func(domain string) bool {
		short, under := strings.CutSuffix(name, "."+strings.TrimSuffix(domain, "."))
		return under && (strings.Contains(short, ".") || len(r.rules.forName(short)) > 0)
	}) && !r.firstSearch(name) {
		return
	}
	attempt := network.Attempt{Action: network.Blocked, Protocol: "dns", Name: name}
	if policy.IsHostName(name) {
		attempt.Allow = []string{name}
	}
	r.log.note(attempt)
}

// firstSearch reports whether name is one label under a search domain, as a service in a cluster is.
func (r *resolver) firstSearch(name string) bool {
	label, rest, _ := strings.Cut(name, ".")
	return slices.Contains(r.Conf.Search, rest) && len(r.rules.forName(label)) == 0
}

// ask returns the first answer that can be relied on, or nil.
func (r *resolver) ask(query *dns.Msg, diverted bool) *dns.Msg {
	key := asking{query.Question[0], diverted}
	if answer := r.recent.get(key, time.Now()); answer != nil {
		return answer
	}
	for _, server := range r.upstreams {
		docker := server.address.Addr() == network.DockerResolver
		if docker && diverted && r.SharedStack {
			continue // the query may be its own
		}
		answer, err := server.exchange(query)
		if err != nil || answer.Rcode != dns.RcodeSuccess && answer.Rcode != dns.RcodeNameError {
			continue
		}
		// A workload with raw sockets in that resolver's namespace can forge its
		// answers, so they count only where they open nothing.
		addresses, _ := addressesIn(answer, query.Question[0].Name)
		if !docker || !r.SharedStack || r.Enforced != policy.EgressAllowlist || !slices.ContainsFunc(addresses, r.rules.public) {
			r.recent.add(key, answer, time.Now())
			return answer
		}
	}
	return nil
}

// addressesIn follows the aliases from name, and returns the addresses with the shortest TTL on the way.
func addressesIn(answer *dns.Msg, name string) (addresses []netip.Addr, ttl time.Duration) {
	const maxAliases, maxAddresses = 16, 256
	ttl = maxTTL
	for range maxAliases {
		alias := ""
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
				alias = record.Target
			default:
				continue
			}
			ttl = min(ttl, time.Duration(record.Header().Ttl)*time.Second)
		}
		if name = alias; alias == "" {
			break
		}
	}
	addresses = slices.DeleteFunc(addresses, func(a netip.Addr) bool { return !a.IsValid() })
	return addresses[:min(len(addresses), maxAddresses)], ttl
}
