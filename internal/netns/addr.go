package netns

import (
	"net"
	"net/netip"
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
