package gateway

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
	"github.com/bulkhead-runtime/bulkhead/internal/network/proxy"
)

// reviewBatch is how many flows the proxy is asked about at once, which bounds the memory that it needs.
const reviewBatch = 1024

// revokeForwardedFlows ends the flows that the kernel forwards and that the rules no longer allow. It returns their number.
//
// It marks their conntrack entries. If it deleted them, the server's next packet would start an inbound flow, and the
// sandbox's packets would pass as replies.
func (g *gateway) revokeForwardedFlows() (ended int, err error) {
	families := []netlink.InetFamily{unix.AF_INET}
	if g.hasIPv6() {
		families = append(families, unix.AF_INET6)
	}
	for _, family := range families {
		entries, err := g.listOutboundFlows(family)
		if err != nil {
			return ended, fmt.Errorf("list the sandbox's connections: %w", err)
		}
		allowed, err := g.review(entries)
		if err != nil {
			return ended, err
		}
		count, err := g.markFlows(family, entries, allowed)
		ended += count
		if err != nil {
			return ended, fmt.Errorf("end the sandbox's connections: %w", err)
		}
	}
	return ended, nil
}

// listOutboundFlows returns the conntrack entries of the flows that the sandbox has opened and that the kernel forwards.
func (g *gateway) listOutboundFlows(family netlink.InetFamily) ([]*netlink.ConntrackFlow, error) {
	entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, family)
	if err != nil {
		return nil, err
	}
	sandbox := g.sandboxPrefixes()
	isSandbox := func(address netip.Addr) bool {
		return slices.ContainsFunc(sandbox, func(prefix netip.Prefix) bool { return prefix.Addr() == address })
	}
	own := g.ownAddresses()

	return slices.DeleteFunc(entries, func(entry *netlink.ConntrackFlow) bool {
		endsAtProxy := slices.Contains(own, netns.Address(entry.Reverse.SrcIP))
		return !isSandbox(flowOf(entry).Source.Addr()) || endsAtProxy || entry.Mark&gatewayMark != 0
	}), nil
}

// review asks the proxy which flows are allowed, since only the proxy knows the names behind addresses.
func (g *gateway) review(entries []*netlink.ConntrackFlow) ([]bool, error) {
	var allowed []bool
	for batch := range slices.Chunk(entries, reviewBatch) {
		var request proxy.Request
		for _, entry := range batch {
			request.Review = append(request.Review, flowOf(entry))
		}
		response, err := g.proxy.call(request)
		if err != nil {
			return nil, err
		}
		if len(response.Allowed) != len(batch) {
			return nil, errors.New(proxy.Name + " did not review every connection")
		}
		allowed = append(allowed, response.Allowed...)
	}
	return allowed, nil
}

func (g *gateway) markFlows(family netlink.InetFamily, entries []*netlink.ConntrackFlow, allowed []bool) (ended int, err error) {
	portless := portlessFilter{}
	for i, entry := range entries {
		isAllowed := allowed[i]
		wasRevoked := entry.Mark&revokedMark != 0
		protocol := entry.Forward.Protocol

		switch {
		case isAllowed != wasRevoked:
			// Nothing has changed for this flow.
		case protocol != unix.IPPROTO_TCP && protocol != unix.IPPROTO_UDP:
			portless[flowOf(entry)] = true
		case isAllowed:
			// A UDP flow lives for as long as the sandbox sends on it, and must work again.
			err = setFlowMark(family, entry, approvedMark)
		default:
			wasOpen := isOpen(entry)
			err = setFlowMark(family, entry, revokedMark)
			if wasOpen {
				g.provokeReset(flowOf(entry))
				ended++
			}
		}
		if err != nil {
			return ended, err
		}
	}

	if len(portless) > 0 {
		_, err = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, portless)
	}
	return ended, ignoreGone(err)
}

func setFlowMark(family netlink.InetFamily, entry *netlink.ConntrackFlow, mark uint32) error {
	update := *entry
	update.Mark = mark
	update.ProtoInfo = nil // The kernel would take the state that was listed for the current one.
	update.Labels = nil
	update.TimeOut = max(entry.TimeOut, 1)
	return ignoreGone(netlink.ConntrackUpdate(netlink.ConntrackTable, family, &update))
}

// ignoreGone drops the error for an entry that has expired since it was listed.
func ignoreGone(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// isOpen is false for a TCP connection that both sides have closed, which conntrack remembers for a while.
func isOpen(entry *netlink.ConntrackFlow) bool {
	tcp, isTCP := entry.ProtoInfo.(*netlink.ProtoInfoTCP)
	return !isTCP || tcp.State < nl.TCP_CONNTRACK_LAST_ACK
}

// provokeReset ends a revoked TCP connection even if it is idle. Each end answers a probe with an ACK, and the rules answer
// that with a reset, which so has the right sequence number.
func (g *gateway) provokeReset(flow packet.Flow) {
	if flow.Protocol != unix.IPPROTO_TCP {
		return
	}
	for _, direction := range []packet.Flow{flow, flow.Reversed()} {
		packet.Probe(direction, rand.Uint32()).Inject(g.injector, packet.Provoke) //nolint:gosec // Any number will do.
	}
}

// portlessFilter selects the entries of protocols such as ICMP, which the netlink library can delete but not mark.
type portlessFilter map[packet.Flow]bool

func (f portlessFilter) MatchConntrackFlow(entry *netlink.ConntrackFlow) bool {
	return f[flowOf(entry)]
}

func flowOf(entry *netlink.ConntrackFlow) packet.Flow {
	tuple := entry.Forward
	return packet.Flow{
		Protocol:    tuple.Protocol,
		Source:      netip.AddrPortFrom(netns.Address(tuple.SrcIP), tuple.SrcPort),
		Destination: netip.AddrPortFrom(netns.Address(tuple.DstIP), tuple.DstPort),
	}
}
