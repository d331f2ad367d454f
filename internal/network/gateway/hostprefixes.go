package gateway

import (
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

// listHostPrefixes returns the host's own addresses, and the prefixes that it routes to its containers.
func listHostPrefixes() ([]netip.Prefix, error) {
	var prefixes []netip.Prefix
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
			prefixes = append(prefixes, singleIP(netns.Address(address.IP)))
		}
		prefixes = append(prefixes, containerPrefixes(links, routes)...)
		return nil
	})
	return prefixes, err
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
