package gateway

import (
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// reportPacket reports a packet that the forward chain has logged.
func (g *gateway) reportPacket(packet []byte) {
	protocol, destination := parsePacket(packet)
	if !destination.IsValid() {
		return
	}
	g.reporter.report(g.describeAttempt(protocol, destination))
}

// describeAttempt works out what the rules did with a logged packet, and which entries of network.allow it needs.
func (g *gateway) describeAttempt(protocol string, destination netip.AddrPort) network.Attempt {
	name := g.names.nameOf(destination.Addr())
	allowed, entries := g.egress.evaluate(g.Watched, name, destination)
	attempt := network.Attempt{
		Action:   network.Blocked,
		Protocol: protocol,
		Name:     name,
		Address:  destination.Addr(),
		Port:     destination.Port(),
		Allow:    entries,
	}

	// In audit mode every new connection is logged, whether or not the enforced mode lets it pass.
	if g.Watched != g.Enforced {
		passed, _ := g.egress.evaluate(g.Enforced, name, destination)
		switch {
		case !passed:
			attempt.Action = network.Blocked
		case allowed && g.Watched != policy.EgressNone:
			attempt.Action = network.Allowed
		default:
			attempt.Action = network.WouldBlock
		}
		return attempt
	}

	// Otherwise only refused packets are logged. If network.allow seems to cover this one, explain why it was refused.
	switch {
	case allowed && protocol == "udp" && slices.Contains(webPorts, destination.Port()):
		attempt.Detail = "a name does not allow QUIC, and clients fall back to TCP"
		attempt.Allow = nil
	case allowed:
		attempt.Detail = "the name's TTL has run out, or a name does not allow this protocol"
		attempt.Allow = []string{addressEntry(destination)}
	}
	return attempt
}

// parsePacket reads the headers of an IP packet, which may be truncated or malformed. The destination is invalid if
// there is no IP header, and its port is 0 if there is no TCP or UDP header.
func parsePacket(packet []byte) (protocol string, destination netip.AddrPort) {
	var number uint8
	var addressBytes, transport []byte

	version := header.IPVersion(packet)
	switch {
	case version == header.IPv4Version && len(packet) >= header.IPv4MinimumSize:
		ip := header.IPv4(packet)
		number = ip.Protocol()
		addressBytes = ip.DestinationAddressSlice()
		transport = packet[min(len(packet), int(ip.HeaderLength())):]
	case version == header.IPv6Version && len(packet) >= header.IPv6MinimumSize:
		ip := header.IPv6(packet)
		number = ip.NextHeader()
		addressBytes = ip.DestinationAddressSlice()
		transport = packet[header.IPv6MinimumSize:]
	}

	var port uint16
	hasPorts := number == unix.IPPROTO_TCP || number == unix.IPPROTO_UDP
	if hasPorts && len(transport) >= header.UDPMinimumSize {
		port = header.UDP(transport).DestinationPort() // TCP has it at the same offset.
	}

	address, _ := netip.AddrFromSlice(addressBytes)
	return protocolName(number), netip.AddrPortFrom(address, port)
}

// protocolName returns the audit log's name for an IP protocol.
func protocolName(number uint8) string {
	switch number {
	case unix.IPPROTO_TCP:
		return "tcp"
	case unix.IPPROTO_UDP:
		return "udp"
	case unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6:
		return "icmp"
	default:
		return strconv.Itoa(int(number))
	}
}
