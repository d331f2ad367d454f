package gateway

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const logGroup = 1

// From linux/netfilter/nfnetlink_log.h.
const (
	logConfigMessage = unix.NFNL_SUBSYS_ULOG<<8 | 1
	logCommand       = 1
	logCommandBind   = 1
	logPayload       = 9
	logHeaderSize    = 4
)

// watchFilter notes the packets that the filter reports.
func (g *gateway) watchFilter() error {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return err
	}
	bind, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: logCommand, Data: []byte{logCommandBind}}})
	if err == nil {
		_, err = conn.Execute(netlink.Message{
			Header: netlink.Header{Type: logConfigMessage, Flags: netlink.Request | netlink.Acknowledge},
			Data:   append([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, logGroup}, bind...),
		})
	}
	if err := errors.Join(err, conn.SetOption(netlink.NoENOBUFS, true)); err != nil {
		return err
	}
	g.run("read the filter's reports", func() error {
		for {
			messages, err := conn.Receive()
			if err != nil {
				return err
			}
			for _, m := range messages {
				attributes, _ := netlink.UnmarshalAttributes(m.Data[min(len(m.Data), logHeaderSize):])
				for _, a := range attributes {
					if a.Type == logPayload {
						g.notePacket(a.Data)
					}
				}
			}
		}
	})
	return nil
}

func (g *gateway) notePacket(packet []byte) {
	protocol, to := parsePacket(packet)
	if !to.IsValid() {
		return
	}
	attempt := network.Attempt{Action: network.Blocked, Protocol: protocol, Name: g.names.of(to.Addr()), Address: to.Addr(), Port: to.Port()}
	var allowed bool
	allowed, attempt.Allow = g.rules.judge(g.Watched, attempt.Name, to)
	passed, _ := g.rules.judge(g.Enforced, attempt.Name, to)
	switch {
	case g.Watched == g.Enforced && allowed && protocol == "udp" && slices.Contains(webPorts, to.Port()):
		attempt.Detail, attempt.Allow = "a name does not allow QUIC, and clients fall back to TCP", nil
	case g.Watched == g.Enforced && allowed:
		attempt.Detail, attempt.Allow = "the name's TTL has run out, or a name does not allow this protocol", []string{addressEntry(to)}
	case g.Watched == g.Enforced || !passed:
	case allowed && g.Watched != policy.EgressNone:
		attempt.Action = network.Allowed
	default:
		attempt.Action = network.WouldBlock
	}
	g.log.note(attempt)
}

// parsePacket reads the start of an IP packet. The port is 0 where there is none.
func parsePacket(packet []byte) (protocol string, to netip.AddrPort) {
	var number uint8
	var address, rest []byte
	switch version := header.IPVersion(packet); {
	case version == header.IPv4Version && len(packet) >= header.IPv4MinimumSize:
		h := header.IPv4(packet)
		number, address, rest = h.Protocol(), h.DestinationAddressSlice(), packet[min(len(packet), int(h.HeaderLength())):]
	case version == header.IPv6Version && len(packet) >= header.IPv6MinimumSize:
		h := header.IPv6(packet)
		number, address, rest = h.NextHeader(), h.DestinationAddressSlice(), packet[header.IPv6MinimumSize:]
	}
	var port uint16
	if (number == unix.IPPROTO_TCP || number == unix.IPPROTO_UDP) && len(rest) >= header.UDPMinimumSize {
		port = header.UDP(rest).DestinationPort() // TCP has it in the same place
	}
	a, _ := netip.AddrFromSlice(address)
	protocol = map[uint8]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_ICMPV6: "icmp"}[number]
	if protocol == "" {
		protocol = strconv.Itoa(int(number))
	}
	return protocol, netip.AddrPortFrom(a, port)
}
