package gateway

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// neverPublic has the ranges that are not public on any host.
var neverPublic = []string{
	"0.0.0.0/8",        // "this network"
	"127.0.0.0/8",      // loopback
	"224.0.0.0/3",      // multicast, reserved and broadcast
	"10.0.0.0/8",       // private
	"172.16.0.0/12",    // private
	"192.168.0.0/16",   // private
	"100.64.0.0/10",    // shared address space (carrier-grade NAT)
	"198.18.0.0/15",    // benchmarking
	"169.254.0.0/16",   // link-local, with most clouds' metadata service
	"192.0.0.0/24",     // IETF protocol assignments, with a cloud's metadata service
	"168.63.129.16/32", // Azure's platform address

	"::/10",    // unspecified, loopback and IPv4-mapped
	"100::/8",  // discard-only and reserved
	"fc00::/7", // unique local
	"fe80::/9", // link-local and site-local
	"ff00::/8", // multicast

	// These embed an IPv4 address, which could be a private one.
	"64:ff9b:1::/48", // local-use NAT64
	"2001::/32",      // Teredo
	"2002::/16",      // 6to4
}

// egressPolicy answers questions about destinations for one sandbox, from network.allow and from which addresses are
// public as seen from that sandbox. It does not change once it is built.
type egressPolicy struct {
	// ranges has the entries of network.allow that are addresses or CIDRs.
	ranges []policy.Destination
	// names has the entries that are names or wildcards.
	names     []policy.Destination
	nonPublic []netip.Prefix
}

// newEgressPolicy builds the policy. local has the prefixes of the host and the sandbox, which do not count as public.
func newEgressPolicy(allow []policy.Destination, local []netip.Prefix) *egressPolicy {
	p := &egressPolicy{}
	for _, entry := range allow {
		if entry.Name == "" {
			p.ranges = append(p.ranges, entry)
		} else {
			p.names = append(p.names, entry)
		}
	}

	for _, cidr := range neverPublic {
		p.addNonPublic(netip.MustParsePrefix(cidr))
	}
	for _, prefix := range local {
		p.addNonPublic(prefix.Masked())
	}
	return p
}

// addNonPublic adds a prefix and its NAT64 form, unless an earlier prefix covers it.
func (p *egressPolicy) addNonPublic(prefix netip.Prefix) {
	for _, known := range p.nonPublic {
		if known.Bits() <= prefix.Bits() && known.Contains(prefix.Addr()) {
			return
		}
	}
	p.nonPublic = append(p.nonPublic, prefix)
	if prefix.Addr().Is4() {
		p.nonPublic = append(p.nonPublic, nat64Prefix(prefix))
	}
}

// nat64Prefix embeds an IPv4 prefix in NAT64's well-known prefix, 64:ff9b::/96.
func nat64Prefix(prefix netip.Prefix) netip.Prefix {
	const wellKnownBits = 96
	address := netip.MustParseAddr("64:ff9b::").As16()
	copy(address[wellKnownBits/8:], prefix.Addr().AsSlice())
	return netip.PrefixFrom(netip.AddrFrom16(address), wellKnownBits+prefix.Bits())
}

func (p *egressPolicy) isPublic(address netip.Addr) bool {
	return !slices.ContainsFunc(p.nonPublic, func(prefix netip.Prefix) bool { return prefix.Contains(address) })
}

// entriesForName returns the entries that cover a name, whatever their port. The name must be in lower case, with no
// trailing dot.
func (p *egressPolicy) entriesForName(name string) []policy.Destination {
	var entries []policy.Destination
	for _, entry := range p.names {
		suffix, isWildcard := strings.CutPrefix(entry.Name, "*")
		if name == entry.Name || (isWildcard && strings.HasSuffix(name, suffix)) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// listsName reports whether an entry covers a name on any port.
func (p *egressPolicy) listsName(name string) bool {
	return len(p.entriesForName(name)) > 0
}

// allowsName reports whether a name that the workload sent is a valid host name that is allowed on port.
func (p *egressPolicy) allowsName(name string, port uint16) bool {
	if !policy.IsHostName(name) {
		return false
	}
	_, ok := p.findNameEntry(name, port)
	return ok
}

func (p *egressPolicy) findNameEntry(name string, port uint16) (policy.Destination, bool) {
	for _, entry := range p.entriesForName(name) {
		if coversPort(entry, port) {
			return entry, true
		}
	}
	return policy.Destination{}, false
}

func (p *egressPolicy) findRangeEntry(destination netip.AddrPort) (policy.Destination, bool) {
	for _, entry := range p.ranges {
		if entry.Prefix.Contains(destination.Addr()) && coversPort(entry, destination.Port()) {
			return entry, true
		}
	}
	return policy.Destination{}, false
}

func coversPort(entry policy.Destination, port uint16) bool {
	return entry.Port == 0 || entry.Port == port
}

// evaluate reports whether a mode allows a connection, and returns the entries of network.allow that the connection
// uses or would need. name is the name that resolved to the destination, or empty.
//
// The result is only for the audit log. The nftables rules do the enforcing.
func (p *egressPolicy) evaluate(mode policy.EgressMode, name string, destination netip.AddrPort) (bool, []string) {
	if mode >= policy.EgressAllowlist && name != "" {
		return p.evaluateByName(name, destination)
	}
	if entry, ok := p.findRangeEntry(destination); ok {
		return true, []string{entry.String()}
	}
	if mode < policy.EgressAllowlist && p.isPublic(destination.Addr()) {
		return true, nil
	}
	return mode == policy.EgressOpen, []string{addressEntry(destination)}
}

// evaluateByName is evaluate under an allow-list, for a destination that the workload found through DNS.
func (p *egressPolicy) evaluateByName(name string, destination netip.AddrPort) (bool, []string) {
	nameEntry, nameAllowed := p.findNameEntry(name, destination.Port())
	if !nameAllowed {
		nameEntry = policy.Destination{Name: name, Port: destination.Port()}
	}

	if rangeEntry, ok := p.findRangeEntry(destination); ok {
		// The address is allowed, but the name must be listed too, on any port, or it would not resolve.
		return p.listsName(name), []string{nameEntry.String(), rangeEntry.String()}
	}
	if p.isPublic(destination.Addr()) {
		return nameAllowed, []string{nameEntry.String()}
	}
	// A name never allows an address that is not public.
	return false, []string{nameEntry.String(), addressEntry(destination)}
}

// addressEntry returns the entry of network.allow that allows exactly this destination.
func addressEntry(destination netip.AddrPort) string {
	if destination.Port() == 0 {
		return destination.Addr().String()
	}
	return destination.String()
}
