package gateway

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// The gateway and the sandbox both have the client's addresses, so the network
// sees no difference between them. A packet for one of those goes on to the
// sandbox, unless the filter has marked it as the gateway's.
const (
	ownMark      = 1
	sandboxTable = 100
)

// The gateway's ports are below those that Linux and gVisor choose, so no connection is taken for the sandbox's.
const firstOwnPort, lastOwnPort = 2000, 15999

// routerSettings override whatever the namespace has inherited from the node's.
var routerSettings = [][2]string{
	{"ipv4/ip_forward", "1"},
	{"ipv4/conf/all/accept_local", "1"},
	{"ipv4/conf/all/rp_filter", "0"},
	{"ipv4/conf/default/rp_filter", "0"},
	{"ipv4/conf/all/arp_filter", "0"},
	{"ipv4/conf/all/arp_ignore", "0"},
	// Every refusal is told, so that none hangs.
	{"ipv4/icmp_ratemask", "0"},
	{"ipv4/ip_local_port_range", fmt.Sprint(firstOwnPort, lastOwnPort)},
	{"ipv4/tcp_tw_reuse", "1"},
	{"netfilter/nf_conntrack_tcp_be_liberal", "1"},
}

// route makes the gateway a router between the inner and the outer links.
func (g *gateway) route() error {
	err := netns.LoopbackUp()
	for _, setting := range routerSettings {
		err = errors.Join(err, sysctl(setting[0], setting[1]))
	}
	own := g.ownAddresses()
	for _, address := range own {
		if address.Is6() {
			err = errors.Join(err, sysctl("ipv6/conf/all/forwarding", "1"), sysctl("ipv6/icmp/ratelimit", "0"), sysctl("ipv6/conf/lo/disable_ipv6", "0"))
		}
		err = errors.Join(err, preferSandbox(address))
	}
	lo, missing := netlink.LinkByName("lo")
	if err = errors.Join(err, missing); err != nil {
		return fmt.Errorf("set up routing: %w", err)
	}
	for _, address := range own {
		if err := netlink.AddrAdd(lo, &netlink.Addr{IPNet: netns.IPNet(single(address)), Flags: unix.IFA_F_NODAD}); err != nil {
			return fmt.Errorf("take the address %s: %w", address, err)
		}
	}
	for i, s := range g.splices {
		if err := s.connect(i, own); err != nil {
			return fmt.Errorf("make a copy of %s: %w", s.Name, err)
		}
		if err := s.route(own); err != nil {
			return fmt.Errorf("route %s: %w", s.Name, err)
		}
		_ = s.addShortcut() // a kernel before 5.10, or one without BPF, is only slower
	}
	return nil
}

// preferSandbox puts the sandbox's table ahead of the local one, for the family of address.
func preferSandbox(address netip.Addr) error {
	rule := func(priority, table int, mark uint32) *netlink.Rule {
		r := netlink.NewRule()
		r.Family, r.Priority, r.Table, r.Mark = netlink.FAMILY_V4, priority, table, mark
		if address.Is6() {
			r.Family = netlink.FAMILY_V6
		}
		return r
	}
	return errors.Join(netlink.RuleAdd(rule(1, unix.RT_TABLE_LOCAL, ownMark)), netlink.RuleAdd(rule(2, sandboxTable, 0)),
		netlink.RuleAdd(rule(3, unix.RT_TABLE_LOCAL, 0)), netlink.RuleDel(rule(0, unix.RT_TABLE_LOCAL, 0)))
}

func (s *splice) route(own []netip.Addr) error {
	outer, err := configureByName(s.Interface)
	if err != nil {
		return err
	}
	err = errors.Join(sysctl("ipv4/conf/"+s.Name+"/rp_filter", "0"), sysctl("ipv4/neigh/"+s.Name+"/proxy_delay", "0"))
	for _, p := range s.global() {
		// The sandbox would drop an ICMP error that came from its own address.
		route := &netlink.Route{LinkIndex: s.inner.Attrs().Index, Table: sandboxTable, Dst: netns.IPNet(single(p.Addr())), Src: own[len(own)-1].AsSlice()}
		if p.Addr().Is4() {
			route.Src = own[0].AsSlice()
			// ARP goes by the routes, and so does not take the address for a local one.
			err = errors.Join(err, netlink.NeighSet(&netlink.Neigh{LinkIndex: outer.Attrs().Index, Flags: netlink.NTF_PROXY, IP: p.Addr().AsSlice()}))
		}
		err = errors.Join(err, netlink.RouteReplace(route))
	}
	return err
}
