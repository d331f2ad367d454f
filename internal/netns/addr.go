package netns

import (
	"net"
	"net/netip"
	"slices"
)

// Address converts a net.IP, which the netlink library uses. A nil IP gives the zero Addr.
func Address(ip net.IP) netip.Addr {
	address, _ := netip.AddrFromSlice(ip)
	return address.Unmap()
}

// Prefix converts a net.IPNet, and keeps its host bits.
func Prefix(n *net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(Address(n.IP), bits)
}

// IPNet is the inverse of [Prefix].
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// HasIPv4 reports whether any of the prefixes is an IPv4 one.
func HasIPv4(prefixes []netip.Prefix) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Addr().Is4() })
}

// HasIPv6 reports whether any of the prefixes is an IPv6 one.
func HasIPv6(prefixes []netip.Prefix) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Addr().Is6() })
}
