package gateway

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The ports that the gateway listens on, at its own addresses.
const (
	dnsPort = 53
	// redirectedDNSPort receives, through DNAT, the queries that were addressed to another server.
	redirectedDNSPort = 54
	// proxyPort receives, through DNAT, the TCP connections to addresses in the allow set.
	proxyPort = 55
)

// The regular chains that accept a destination. Each returns to its caller if it does not.
const (
	// listedChain accepts the addresses and CIDRs in network.allow.
	listedChain = "listed"
	// publicChain accepts public addresses.
	publicChain = "public"
	// namedChain accepts UDP and ICMP to the allow set.
	namedChain = "named"
)

// webPorts are the ports on which an allowed name permits only TLS and HTTP over TCP. UDP is blocked there, because
// the gateway does not check the SNI in QUIC.
var webPorts = []uint16{80, 443}

// bothFamilies has an address of each family.
var bothFamilies = []netip.Addr{network.Address4, network.Address6}

var (
	fromSandbox = metaIs(expr.MetaKeyIIFGROUP, vethGroup)
	toSandbox   = metaIs(expr.MetaKeyOIFGROUP, vethGroup)

	isNew         = conntrackHas(expr.CtKeySTATE, expr.CtStateBitNEW)
	isEstablished = conntrackHas(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	isInvalid     = conntrackHas(expr.CtKeySTATE, expr.CtStateBitINVALID)
	// isGatewayConnection matches the connections that the gateway process itself has opened.
	isGatewayConnection = conntrackHas(expr.CtKeyMARK, gatewayMark)
)

// filter is the nftables table in the gateway's namespace. It implements allowSet.
type filter struct {
	*nftTable
	// allowed4 and allowed6 are the allow set: the addresses, with their ports, that allowed names have resolved to.
	allowed4, allowed6 *nftables.Set
}

func (g *gateway) installFilter() (*filter, error) {
	table, err := newNFTTable()
	if err != nil {
		return nil, err
	}
	f := &filter{nftTable: table}

	f.allowed4, err = f.addDestinationSet("allowed4", nftables.TypeIPAddr)
	if err != nil {
		return nil, err
	}
	f.allowed6, err = f.addDestinationSet("allowed6", nftables.TypeIP6Addr)
	if err != nil {
		return nil, err
	}

	refuse := f.addRefuseChain()
	f.addListedChain(g.egress.ranges)
	f.addPublicChain(g.egress.nonPublic)
	f.addNamedChain()

	f.addAntiSpoofChain(g.sandboxPrefixes())
	f.addMarkChains()
	f.addInputChain(refuse)
	f.addDNATChain(g.Enforced, g.Watched, g.ownAddresses())
	f.addForwardChain(g.Enforced, g.Watched, refuse)
	return f, f.commit()
}

// addDestinationSet adds a set whose keys are an address and a port.
func (f *filter) addDestinationSet(name string, addressType nftables.SetDatatype) (*nftables.Set, error) {
	set := &nftables.Set{
		Table:   f.table,
		Name:    name,
		KeyType: nftables.MustConcatSetType(addressType, nftables.TypeInetService),
	}
	return set, f.conn.AddSet(set, nil)
}

// setFor returns the part of the allow set for the family of an address.
func (f *filter) setFor(address netip.Addr) *nftables.Set {
	if address.Is4() {
		return f.allowed4
	}
	return f.allowed6
}

func (f *filter) addListedChain(ranges []policy.Destination) {
	chain := f.addChain(listedChain)
	for _, entry := range ranges {
		if entry.Port == 0 {
			chain.add(destinationIn(entry.Prefix), accept)
			continue
		}
		chain.add(destinationIn(entry.Prefix), isTCP, destinationPortIs(entry.Port), accept)
		chain.add(destinationIn(entry.Prefix), isUDP, destinationPortIs(entry.Port), accept)
	}
}

func (f *filter) addPublicChain(nonPublic []netip.Prefix) {
	chain := f.addChain(publicChain)
	for _, prefix := range nonPublic {
		chain.add(destinationIn(prefix), returnToCaller)
	}
	chain.add(accept)
}

// addNamedChain has no rule for TCP, which goes through the proxy and is not forwarded.
func (f *filter) addNamedChain() {
	chain := f.addChain(namedChain)
	for _, port := range webPorts {
		chain.add(isUDP, destinationPortIs(port), returnToCaller)
	}
	for _, family := range bothFamilies {
		set := f.setFor(family)
		chain.add(isUDP, destinationAndPortInSet(set, family), accept)
		for _, protocol := range []byte{unix.IPPROTO_UDP, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6} {
			chain.add(protocolIs(protocol), destinationInSet(set, family), accept)
		}
	}
}

// addAntiSpoofChain drops packets from the sandbox whose source address is not its own, before conntrack sees them.
func (f *filter) addAntiSpoofChain(sandboxPrefixes []netip.Prefix) {
	chain := f.addBaseChain("antispoof", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	chain.add(not(fromSandbox), accept)
	for _, prefix := range sandboxPrefixes {
		chain.add(sourceIn(singleIP(prefix.Addr())), accept)
	}
	chain.add(drop)
}

// addMarkChains sets gatewayMark on the inbound packets that are for the gateway and not for the sandbox, which has
// the same address. Those are the replies in the gateway's own connections, and NDP.
func (f *filter) addMarkChains() {
	output := f.addBaseChain("output", nftables.ChainTypeFilter, nftables.ChainHookOutput, nftables.ChainPriorityFilter)
	output.add(not(toSandbox), isNew, setConntrackMark(gatewayMark))

	inbound := f.addBaseChain("mangle", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	inbound.add(fromSandbox, accept)
	inbound.add(isGatewayConnection, setMark(gatewayMark))
	inbound.add(isNeighbourDiscovery(), setMark(gatewayMark))
}

// addInputChain protects the gateway's own sockets. The sandbox reaches only the DNS server and what DNAT leads it to.
func (f *filter) addInputChain(refuse clause) {
	const statusDNAT = 1 << 5 // IPS_DST_NAT in linux/netfilter/nf_conntrack_common.h

	chain := f.addBaseChain("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
	chain.add(metaIs(expr.MetaKeyMARK, gatewayMark), accept)
	chain.add(not(fromSandbox), drop)
	chain.add(conntrackHas(expr.CtKeySTATUS, statusDNAT), accept)
	chain.add(destinationIn(singleIP(network.Address4)), destinationPortIs(dnsPort), accept)
	chain.add(refuse)
}

// addDNATChain redirects DNS to the gateway's DNS server, and TCP that only a name allows to the proxy.
func (f *filter) addDNATChain(enforced, watched policy.EgressMode, ownAddresses []netip.Addr) {
	chain := f.addBaseChain("nat", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	chain.add(not(fromSandbox), accept)
	chain.add(destinationIn(singleIP(network.Address4)), accept)
	if watched == policy.EgressOpen {
		return
	}

	for _, own := range ownAddresses {
		chain.add(isUDP, destinationPortIs(dnsPort), dnatTo(own, redirectedDNSPort))
		chain.add(isTCP, destinationPortIs(dnsPort), dnatTo(own, redirectedDNSPort))
	}
	if enforced != policy.EgressAllowlist {
		return
	}

	// A destination that is listed by address needs no check of its name, so it bypasses the proxy.
	chain.add(jump(listedChain))
	for _, own := range ownAddresses {
		chain.add(isTCP, destinationAndPortInSet(f.setFor(own), own), dnatTo(own, proxyPort))
		chain.add(isTCP, destinationInSet(f.setFor(own), own), dnatTo(own, proxyPort))
	}
}

// addForwardChain enforces the egress mode on everything that is routed between the sandbox and the network.
func (f *filter) addForwardChain(enforced, watched policy.EgressMode, refuse clause) {
	chain := f.addBaseChain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	chain.add(not(fromSandbox), toSandbox, accept)
	chain.add(not(fromSandbox), drop)
	// The sandbox has the same source address as the gateway, and must not inject packets into its connections.
	chain.add(isGatewayConnection, drop)
	chain.add(isEstablished, accept)
	if watched == policy.EgressOpen {
		return
	}

	if enforced != policy.EgressOpen {
		chain.add(isInvalid, drop)
	}

	// In audit mode every new connection is logged, so that the audit log has all the destinations that a run needed.
	// Otherwise only the connections that are about to be refused are logged.
	logPacket := slices.Concat(limitPerSecond(nflogPacketsPerSecond), logTo(nflogGroup, nflogSnaplen))
	auditMode := watched != enforced
	if auditMode {
		chain.add(logPacket)
	}
	if enforced == policy.EgressOpen {
		return
	}

	chain.add(jump(listedChain))
	if enforced == policy.EgressPublic {
		chain.add(jump(publicChain))
	} else {
		chain.add(jump(namedChain))
	}
	if !auditMode {
		chain.add(logPacket)
	}
	chain.add(refuse)
}

// update adds and removes elements of the allow set. It is not safe for concurrent use.
func (f *filter) update(added, removed []netip.AddrPort) error {
	for _, destination := range added {
		err := f.conn.SetAddElements(f.setFor(destination.Addr()), setElements(destination))
		f.noteChange(err)
	}
	for _, destination := range removed {
		err := f.conn.SetDeleteElements(f.setFor(destination.Addr()), setElements(destination))
		f.noteChange(err)
	}
	return f.commit()
}

// setElements encodes one destination. Each field of a concatenated key is padded to a multiple of four bytes.
func setElements(destination netip.AddrPort) []nftables.SetElement {
	key := slices.Concat(destination.Addr().AsSlice(), portBytes(destination.Port()), []byte{0, 0})
	return []nftables.SetElement{{Key: key}}
}
