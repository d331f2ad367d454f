package gateway

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/proxy"
)

// readScope works out which addresses are not public, from the host's own and those that it routes to its containers.
func (g *gateway) readScope() (egress.Scope, error) {
	own := []netip.Prefix{singleIP(network.Address6), proxy.Synthetic6}
	local := g.sandboxPrefixes()
	err := netns.Do(network.HostNamespace, func() error {
		links, err := netlink.LinkList()
		if err != nil {
			return err
		}
		addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		if err != nil {
			return err
		}
		routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
		if err != nil {
			return err
		}

		for _, address := range addresses {
			own = append(own, singleIP(netns.Address(address.IP)))
		}
		local = append(local, containerPrefixes(links, routes)...)
		return nil
	})
	if err != nil {
		return egress.Scope{}, fmt.Errorf("list the host's addresses: %w", err)
	}
	return egress.NewScope(own, local), nil
}

// containerPrefixes returns the destinations of the on-link routes that lead to containers: a subnet on a bridge, or
// a single address on a veth.
func containerPrefixes(links []netlink.Link, routes []netlink.Route) []netip.Prefix {
	linkTypes := map[int]string{}
	for _, link := range links {
		linkTypes[link.Attrs().Index] = link.Type()
	}

	// A link with a default route is the host's uplink, even if it is a bridge or a veth.
	for _, route := range routes {
		if route.Gw != nil && route.Dst != nil && netns.Prefix(route.Dst).Bits() == 0 {
			delete(linkTypes, route.LinkIndex)
		}
	}

	var prefixes []netip.Prefix
	for _, route := range routes {
		if route.Gw != nil || route.Dst == nil {
			continue
		}
		prefix := netns.Prefix(route.Dst)
		linkType := linkTypes[route.LinkIndex]
		if linkType == "bridge" || (linkType == "veth" && prefix.IsSingleIP()) {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}
