package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/netns"
)

// configureNetwork makes the guest's interfaces those that the client set up.
func configureNetwork(interfaces []wire.Interface) error {
	if err := netns.LoopbackUp(); err != nil || len(interfaces) == 0 {
		return err
	}
	links, err := netlink.LinkList()
	if err != nil {
		return err
	}
	// The kernel's own names may be ones that other interfaces are to get.
	for i, link := range links {
		if link.Attrs().Flags&net.FlagLoopback == 0 {
			if err := netlink.LinkSetName(link, fmt.Sprint("unnamed", i)); err != nil {
				return err
			}
		}
	}
	for _, want := range interfaces {
		i := slices.IndexFunc(links, func(l netlink.Link) bool { return l.Attrs().HardwareAddr.String() == want.MAC })
		if i < 0 {
			return fmt.Errorf("the guest has no interface for %s", want.Name)
		}
		if err := configureLink(links[i], want); err != nil {
			return fmt.Errorf("configure %s: %w", want.Name, err)
		}
	}
	return nil
}

func configureLink(link netlink.Link, want wire.Interface) error {
	index := link.Attrs().Index
	err := errors.Join(netlink.LinkSetName(link, want.Name), netlink.LinkSetMTU(link, want.MTU), netlink.LinkSetUp(link))
	link.Attrs().Name = want.Name
	for _, address := range want.Addresses {
		// The client has given the address out, and its routes say what is on the link.
		err = errors.Join(err, netlink.AddrReplace(link, &netlink.Addr{IPNet: ipNet(address), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}))
	}
	// A gateway must be reachable before a route can go through it.
	slices.SortStableFunc(want.Routes, func(a, b wire.Route) int { return a.Gateway.BitLen() - b.Gateway.BitLen() })
	for _, r := range want.Routes {
		route := &netlink.Route{LinkIndex: index, Dst: ipNet(r.To), Gw: r.Gateway.AsSlice(), Src: r.Source.AsSlice(), Scope: netlink.Scope(r.Scope), Priority: r.Metric, MTU: r.MTU}
		if r.Gateway.IsValid() {
			route.SetFlag(netlink.FLAG_ONLINK)
		}
		if addErr := netlink.RouteAppend(route); !errors.Is(addErr, unix.EEXIST) {
			err = errors.Join(err, addErr)
		}
	}
	for address, hardware := range want.Neighbours {
		mac, _ := net.ParseMAC(hardware)
		err = errors.Join(err, netlink.NeighSet(&netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: address.AsSlice(), HardwareAddr: mac}))
	}
	return err
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
