package netns

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Interface is how a client set up a link.
type Interface struct {
	Name, MAC string
	MTU       int
	Addresses []netip.Prefix
	Routes    []Route
	// Neighbours are the permanent entries, as hardware addresses.
	Neighbours map[netip.Addr]string
}

// MovedInterfaces is what a gateway has moved out of a namespace, as it was there.
type MovedInterfaces struct {
	Interfaces []Interface
}

// Route is a route through an Interface.
type Route struct {
	To              netip.Prefix
	Gateway, Source netip.Addr
	Scope           uint8
	Metric, MTU     int
	Protocol        int
}

// ConfiguredLinks returns the links of the calling thread's namespace that lead out of it.
func ConfiguredLinks() ([]netlink.Link, error) {
	links, err := netlink.LinkList()
	return slices.DeleteFunc(links, func(l netlink.Link) bool { return l.Attrs().Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp }), err
}

// Describe reads a link's settings.
func Describe(link netlink.Link) (Interface, error) {
	attrs := link.Attrs()
	described := Interface{Name: attrs.Name, MAC: attrs.HardwareAddr.String(), MTU: attrs.MTU, Neighbours: map[netip.Addr]string{}}
	addresses, addressErr := netlink.AddrList(link, netlink.FAMILY_ALL)
	for _, a := range addresses {
		described.Addresses = append(described.Addresses, Prefix(a.IPNet))
	}
	routes, routeErr := netlink.RouteList(link, netlink.FAMILY_ALL)
	for _, r := range routes {
		described.Routes = append(described.Routes, Route{To: Prefix(r.Dst), Gateway: Address(r.Gw), Source: Address(r.Src), Scope: uint8(r.Scope), Protocol: int(r.Protocol), Metric: r.Priority, MTU: r.MTU})
	}
	neighbours, neighbourErr := netlink.NeighList(attrs.Index, netlink.FAMILY_ALL)
	for _, n := range neighbours {
		if n.State&netlink.NUD_PERMANENT != 0 && n.IP != nil {
			described.Neighbours[Address(n.IP)] = n.HardwareAddr.String()
		}
	}
	return described, errors.Join(addressErr, routeErr, neighbourErr)
}

// Configure brings a link up with the addresses, routes and neighbours of want.
func Configure(link netlink.Link, want Interface) error {
	index := link.Attrs().Index
	err := errors.Join(netlink.LinkSetMTU(link, want.MTU), netlink.LinkSetUp(link))
	for _, address := range want.Addresses {
		// The client has given the address out, and its routes say what is on the link.
		err = errors.Join(err, netlink.AddrReplace(link, &netlink.Addr{IPNet: IPNet(address), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}))
	}
	// A gateway must be reachable before a route can go through it.
	for _, r := range slices.SortedStableFunc(slices.Values(want.Routes), func(a, b Route) int { return a.Gateway.BitLen() - b.Gateway.BitLen() }) {
		route := &netlink.Route{LinkIndex: index, Dst: IPNet(r.To), Gw: r.Gateway.AsSlice(), Src: r.Source.AsSlice(), Scope: netlink.Scope(r.Scope), Protocol: netlink.RouteProtocol(r.Protocol), Priority: r.Metric, MTU: r.MTU}
		addErr := netlink.RouteAppend(route)
		if errors.Is(addErr, unix.ENETUNREACH) || errors.Is(addErr, unix.EHOSTUNREACH) {
			route.SetFlag(netlink.FLAG_ONLINK)
			addErr = netlink.RouteAppend(route)
		}
		if !errors.Is(addErr, unix.EEXIST) {
			err = errors.Join(err, addErr)
		}
	}
	for address, hardware := range want.Neighbours {
		mac, _ := net.ParseMAC(hardware)
		err = errors.Join(err, netlink.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: address.AsSlice(), HardwareAddr: mac}))
	}
	return err
}

// Address converts from netlink's form.
func Address(ip net.IP) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}

// Prefix converts from netlink's form.
func Prefix(n *net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(Address(n.IP), bits)
}

// IPNet converts to netlink's form.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// Ingress is the queue that holds the filters for what arrives on a link.
func Ingress(link netlink.Link) *netlink.Ingress {
	return &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Parent: netlink.HANDLE_INGRESS, Handle: netlink.MakeHandle(0xffff, 0)}}
}
