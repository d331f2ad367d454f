package gateway

import (
	"errors"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The ports on the gateway's own addresses.
const (
	dnsPort = 53
	// divertedDNSPort gets the queries that were meant for another server.
	divertedDNSPort = 54
	relayPort       = 55
)

// webPorts carry nothing under a name rule but TLS and HTTP, over TCP. The name in QUIC is not checked.
var webPorts = []uint16{80, 443}

var (
	fromSandbox = meta(expr.MetaKeyIIFGROUP, u32(ownGroup))
	toSandbox   = meta(expr.MetaKeyOIFGROUP, u32(ownGroup))
	known       = connectionHas(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	// gatewaysOwn matches the connections that the gateway itself has made.
	gatewaysOwn = connectionHas(expr.CtKeyMARK, ownMark)
)

// filter is the rules in the gateway's namespace.
type filter struct {
	*ruleset
	// opened has the destinations that allowed names have resolved to, by address family.
	opened map[byte]*nftables.Set
}

var bothFamilies = []netip.Addr{network.Address4, network.Address6}

func (g *gateway) installFilter() (*filter, error) {
	rules, err := newRuleset()
	if err != nil {
		return nil, err
	}
	f := &filter{ruleset: rules, opened: map[byte]*nftables.Set{}}
	for _, a := range bothFamilies {
		name, address := "opened6", nftables.TypeIP6Addr
		if a.Is4() {
			name, address = "opened4", nftables.TypeIPAddr
		}
		set := &nftables.Set{Table: f.table, Name: name, KeyType: nftables.MustConcatSetType(address, nftables.TypeInetService)}
		f.opened[familyOf(a)], err = set, errors.Join(err, f.conn.AddSet(set, nil))
	}
	f.addListed(g.rules)
	f.addArrival(g)
	f.addDiversions(g)
	f.addForwarding(g)
	return f, errors.Join(err, f.commit())
}

// addListed adds chains that accept what is listed by address, and what is public.
func (f *filter) addListed(r *rules) {
	listed := f.chain("listed", "", nil, 0)
	for _, d := range r.ranges {
		if d.Port == 0 {
			listed(to(d.Prefix), accept)
			continue
		}
		listed(to(d.Prefix), tcp, toPort(d.Port), accept)
		listed(to(d.Prefix), udp, toPort(d.Port), accept)
	}
	public := f.chain("public", "", nil, 0)
	for _, p := range r.restricted {
		public(to(p), back)
	}
	public(accept)
}

// addArrival sorts out the packets that are for the gateway itself.
func (f *filter) addArrival(g *gateway) {
	forgery := f.chain("forgery", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)
	forgery(not(fromSandbox), accept)
	for _, p := range g.subnets() {
		forgery(from(single(p.Addr())), accept)
	}
	forgery(drop)

	output := f.chain("output", nftables.ChainTypeFilter, nftables.ChainHookOutput, 0)
	output(not(toSandbox), connectionHas(expr.CtKeySTATE, expr.CtStateBitNEW),
		step{&expr.Immediate{Register: 1, Data: u32(ownMark)}, &expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true}})

	const firstDiscovery, lastDiscovery = 133, 136
	discovery := append(protocol(unix.IPPROTO_ICMPV6), &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 1},
		&expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: []byte{firstDiscovery}, ToData: []byte{lastDiscovery}})
	claim := f.chain("claim", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, *nftables.ChainPriorityMangle)
	claim(fromSandbox, accept)
	claim(gatewaysOwn, setMark(ownMark))
	claim(discovery, setMark(ownMark))

	const diverted = 1 << 5 // IPS_DST_NAT
	input := f.chain("input", nftables.ChainTypeFilter, nftables.ChainHookInput, 0)
	input(meta(expr.MetaKeyMARK, u32(ownMark)), accept)
	input(not(fromSandbox), drop)
	input(connectionHas(expr.CtKeySTATUS, diverted), accept)
	input(to(single(network.Address4)), toPort(dnsPort), accept)
	input(f.addRefusal())
}

// addDiversions sends DNS to the resolver, and TCP that only a name allows to the relay.
func (f *filter) addDiversions(g *gateway) {
	divert := f.chain("divert", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, *nftables.ChainPriorityNATDest)
	divert(not(fromSandbox), accept)
	divert(to(single(network.Address4)), accept)
	if g.Watched == policy.EgressOpen {
		return
	}
	for _, own := range g.ownAddresses() {
		divert(udp, toPort(dnsPort), divertTo(own, divertedDNSPort))
		divert(tcp, toPort(dnsPort), divertTo(own, divertedDNSPort))
	}
	if g.Enforced != policy.EgressAllowlist {
		return
	}
	divert(jump("listed"))
	for _, own := range g.ownAddresses() {
		for _, anyPort := range []bool{false, true} {
			divert(tcp, toMember(f.opened[familyOf(own)], own, anyPort), divertTo(own, relayPort))
		}
	}
}

func (f *filter) addForwarding(g *gateway) {
	named := f.chain("named", "", nil, 0)
	for _, port := range webPorts {
		named(udp, toPort(port), back)
	}
	for _, a := range bothFamilies {
		set := f.opened[familyOf(a)]
		named(udp, toMember(set, a, false), accept)
		for _, number := range []byte{unix.IPPROTO_UDP, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6} {
			named(protocol(number), toMember(set, a, true), accept)
		}
	}

	forward := f.chain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, 0)
	forward(not(fromSandbox), toSandbox, accept)
	forward(not(fromSandbox), drop)
	// The sandbox has the same address, and must not speak in the gateway's connections.
	forward(gatewaysOwn, drop)
	forward(known, accept)
	if g.Watched == policy.EgressOpen {
		return
	}
	if g.Enforced != policy.EgressOpen {
		forward(connectionHas(expr.CtKeySTATE, expr.CtStateBitINVALID), drop)
	}
	// In audit mode every connection is reported, so that the log has all that a run needed.
	report := step{&expr.Limit{Type: expr.LimitTypePkts, Rate: 1000, Unit: expr.LimitTimeSecond, Burst: 1000},
		&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_SNAPLEN | 1<<unix.NFTA_LOG_QTHRESHOLD, Group: logGroup, Snaplen: 128, QThreshold: 1}}
	if g.Watched != g.Enforced {
		forward(report)
	}
	if g.Enforced == policy.EgressOpen {
		return
	}
	forward(jump("listed"))
	if g.Enforced == policy.EgressPublic {
		forward(jump("public"))
	} else {
		forward(jump("named"))
	}
	if g.Watched == g.Enforced {
		forward(report)
	}
	forward(goTo("refuse"))
}

// change opens and closes destinations in one step. Only one call may run at a time.
func (f *filter) change(opened, closed []netip.AddrPort) error {
	element := func(d netip.AddrPort) (*nftables.Set, []nftables.SetElement) {
		return f.opened[familyOf(d.Addr())], []nftables.SetElement{{Key: append(append(d.Addr().AsSlice(), portBytes(d.Port())...), 0, 0)}}
	}
	for _, d := range opened {
		f.queue(f.conn.SetAddElements(element(d)))
	}
	for _, d := range closed {
		f.queue(f.conn.SetDeleteElements(element(d)))
	}
	return f.commit()
}
