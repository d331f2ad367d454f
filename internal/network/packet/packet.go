// Package packet reads the packets that the gateway's rules hand to the proxy, and hands them back with a verdict.
//
// The rules copy the first packet of a flow to NFLOG, and drop it. The proxy later sends it again on the gateway's
// loopback interface, in an Ethernet frame whose source address holds the verdict, and the rules act on that. NFQUEUE
// would do the same job, but its verdicts need CAP_NET_ADMIN, with which the proxy could also rewrite the rules.
package packet

import (
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// NFLOGGroup is the group that the rules log packets to.
const NFLOGGroup = 1

// Flow identifies a connection. The ports are 0 for a protocol other than TCP and UDP.
type Flow struct {
	// Protocol is the IP protocol's number.
	Protocol            uint8
	Source, Destination netip.AddrPort
}

// Reversed returns the flow as its replies have it.
func (f Flow) Reversed() Flow {
	return Flow{Protocol: f.Protocol, Source: f.Destination, Destination: f.Source}
}

// Packet is an IP packet.
type Packet struct {
	Flow
	data []byte
	// transport is the part of data from the TCP or UDP header on. It is nil for other protocols.
	transport []byte
}

// Parse reads the headers of an IP packet, and keeps data. It returns false if they are truncated or malformed.
//
// IPv6 extension headers are not skipped. They count as the packet's protocol, which no name allows.
func Parse(data []byte) (Packet, bool) {
	var ip header.Network
	switch {
	case header.IPv4(data).IsValid(len(data)):
		ip = header.IPv4(data)
	case header.IPv6(data).IsValid(len(data)):
		ip = header.IPv6(data)
	default:
		return Packet{}, false
	}

	p := Packet{data: data}
	p.Protocol = uint8(ip.TransportProtocol()) //nolint:gosec // The header's field is one byte.
	var sourcePort, destinationPort uint16
	if minimum, hasPorts := transportHeaderSize(p.Protocol); hasPorts {
		p.transport = ip.Payload()
		if len(p.transport) < minimum {
			return Packet{}, false
		}
		ports := header.UDP(p.transport) // TCP has them at the same offsets.
		sourcePort = ports.SourcePort()
		destinationPort = ports.DestinationPort()
	}

	p.Source = netip.AddrPortFrom(fromTCPIP(ip.SourceAddress()), sourcePort)
	p.Destination = netip.AddrPortFrom(fromTCPIP(ip.DestinationAddress()), destinationPort)
	return p, true
}

func transportHeaderSize(protocol uint8) (size int, hasPorts bool) {
	switch protocol {
	case unix.IPPROTO_TCP:
		return header.TCPMinimumSize, true
	case unix.IPPROTO_UDP:
		return header.UDPMinimumSize, true
	default:
		return 0, false
	}
}

// Sequence returns a TCP packet's sequence number, by which a repeated SYN can be told from a new connection's.
func (p Packet) Sequence() uint32 {
	return header.TCP(p.transport).SequenceNumber()
}

// setChecksum completes the TCP or UDP checksum, which a sender on a veth leaves to checksum offload.
func (p Packet) setChecksum() {
	if p.transport == nil {
		return
	}
	var transport header.Transport = header.TCP(p.transport)
	if p.Protocol == unix.IPPROTO_UDP {
		transport = header.UDP(p.transport)
	}

	transport.SetChecksum(0)
	pseudoHeader := header.PseudoHeaderChecksum(tcpip.TransportProtocolNumber(p.Protocol),
		toTCPIP(p.Source.Addr()), toTCPIP(p.Destination.Addr()),
		uint16(len(p.transport))) //nolint:gosec // The length came from a 16-bit field.
	sum := ^checksum.Checksum(p.transport, pseudoHeader)
	if sum == 0 {
		sum = 0xffff // The two are equivalent, but in UDP 0 means that there is no checksum.
	}
	transport.SetChecksum(sum)
}

// Probe returns a TCP segment of a flow with a sequence number that is almost certainly outside the window. The receiver
// answers it with an ACK (RFC 9293, section 3.10.7.4), even on an idle connection.
func Probe(flow Flow, sequence uint32) Packet {
	const hopLimit, segmentSize = 64, header.TCPMinimumSize + 1
	source := toTCPIP(flow.Source.Addr())
	destination := toTCPIP(flow.Destination.Addr())

	var data []byte
	if flow.Source.Addr().Is4() {
		data = make([]byte, header.IPv4MinimumSize+segmentSize)
		ip := header.IPv4(data)
		ip.Encode(&header.IPv4Fields{
			TotalLength: header.IPv4MinimumSize + segmentSize,
			TTL:         hopLimit,
			Protocol:    unix.IPPROTO_TCP,
			SrcAddr:     source,
			DstAddr:     destination,
		})
		ip.SetChecksum(^ip.CalculateChecksum())
	} else {
		data = make([]byte, header.IPv6MinimumSize+segmentSize)
		header.IPv6(data).Encode(&header.IPv6Fields{
			PayloadLength:     segmentSize,
			TransportProtocol: header.TCPProtocolNumber,
			HopLimit:          hopLimit,
			SrcAddr:           source,
			DstAddr:           destination,
		})
	}

	// The segment has one byte of data, because Linux rate-limits its answers to empty ones.
	segment := data[len(data)-segmentSize:]
	header.TCP(segment).Encode(&header.TCPFields{
		SrcPort:    flow.Source.Port(),
		DstPort:    flow.Destination.Port(),
		SeqNum:     sequence,
		AckNum:     sequence,
		DataOffset: header.TCPMinimumSize,
		Flags:      header.TCPFlagAck,
	})
	return Packet{Flow: flow, data: data, transport: segment}
}

// ProtocolName returns the audit log's name for an IP protocol.
func ProtocolName(number uint8) string {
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

func fromTCPIP(address tcpip.Address) netip.Addr {
	converted, _ := netip.AddrFromSlice(address.AsSlice())
	return converted
}

func toTCPIP(address netip.Addr) tcpip.Address {
	return tcpip.AddrFromSlice(address.AsSlice())
}
