package gateway

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// neverPublic has the ranges that lead to no public server.
var neverPublic = []string{
	"0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", // this host, multicast and reserved
	"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15", // private, shared, and for benchmarks
	"169.254.0.0/16", "192.0.0.0/24", "168.63.129.16/32", // link-local, and the clouds' metadata services
	"::/10", "100::/8", "fc00::/7", "fe80::/9", "ff00::/8",
	"64:ff9b:1::/48", "2001::/32", "2002::/16", // these carry an IPv4 address, which could be any
}

// rules is network.allow, and what is not public as seen from one sandbox.
type rules struct {
	ranges, names []policy.Destination
	restricted    []netip.Prefix
}

func newRules(allow []policy.Destination, near []netip.Prefix) *rules {
	r := &rules{}
	for _, d := range allow {
		if d.Name == "" {
			r.ranges = append(r.ranges, d)
		} else {
			r.names = append(r.names, d)
		}
	}
	for _, text := range neverPublic {
		r.restrict(netip.MustParsePrefix(text))
	}
	for _, p := range near {
		r.restrict(p.Masked())
	}
	return r
}

func (r *rules) restrict(p netip.Prefix) {
	if slices.ContainsFunc(r.restricted, func(known netip.Prefix) bool { return known.Bits() <= p.Bits() && known.Contains(p.Addr()) }) {
		return
	}
	r.restricted = append(r.restricted, p)
	if p.Addr().Is4() {
		nat64 := netip.MustParseAddr("64:ff9b::").As16()
		copy(nat64[12:], p.Addr().AsSlice())
		r.restricted = append(r.restricted, netip.PrefixFrom(netip.AddrFrom16(nat64), 96+p.Bits()))
	}
}

func (r *rules) public(a netip.Addr) bool {
	return !slices.ContainsFunc(r.restricted, func(p netip.Prefix) bool { return p.Contains(a) })
}

// forName returns the entries that cover a name, which is in lower case with no final dot.
func (r *rules) forName(name string) (entries []policy.Destination) {
	for _, d := range r.names {
		if below, wild := strings.CutPrefix(d.Name, "*"); name == d.Name || wild && strings.HasSuffix(name, below) {
			entries = append(entries, d)
		}
	}
	return entries
}

func hasPort(port uint16) func(policy.Destination) bool {
	return func(d policy.Destination) bool { return d.Port == 0 || d.Port == port }
}

func (r *rules) allowsName(name string, port uint16) bool {
	return policy.IsHostName(name) && slices.ContainsFunc(r.forName(name), hasPort(port))
}

// judge says whether a mode lets a connection through, and with which entries
// it does or would. name is the one that was resolved to the address, if any.
func (r *rules) judge(mode policy.EgressMode, name string, to netip.AddrPort) (allowed bool, entries []string) {
	byName := mode >= policy.EgressAllowlist && name != ""
	if byName {
		entry := policy.Destination{Name: name, Port: to.Port()}
		covering := r.forName(name)
		if i := slices.IndexFunc(covering, hasPort(to.Port())); i >= 0 {
			entry, allowed = covering[i], true
		}
		entries = []string{entry.String()}
	}
	if i := slices.IndexFunc(r.ranges, func(d policy.Destination) bool { return d.Prefix.Contains(to.Addr()) && hasPort(to.Port())(d) }); i >= 0 {
		// The name must still be listed, or it would not have been resolved.
		return !byName || len(r.forName(name)) > 0, append(entries, r.ranges[i].String())
	}
	if r.public(to.Addr()) && (byName || mode < policy.EgressAllowlist) {
		return allowed || !byName, entries
	}
	return mode == policy.EgressOpen, append(entries, addressEntry(to))
}

func addressEntry(to netip.AddrPort) string {
	if to.Port() == 0 {
		return to.Addr().String()
	}
	return to.String()
}

// surveyNode returns the node's addresses, and those that it routes to containers of its own.
func surveyNode() (found []netip.Prefix, err error) {
	err = netns.Do(network.NodeNamespace, func() error {
		links, linkErr := netlink.LinkList()
		addresses, addressErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
		routes, routeErr := netlink.RouteList(nil, netlink.FAMILY_ALL)
		for _, err := range []error{linkErr, addressErr, routeErr} {
			if err != nil {
				return err
			}
		}
		for _, a := range addresses {
			found = append(found, single(netns.Address(a.IP)))
		}
		kinds := map[int]string{}
		for _, link := range links {
			kinds[link.Attrs().Index] = link.Type()
		}
		for _, r := range routes {
			if r.Gw != nil && r.Dst != nil && netns.Prefix(r.Dst).Bits() == 0 {
				delete(kinds, r.LinkIndex) // it is the way out
			}
		}
		for _, r := range routes {
			if kind := kinds[r.LinkIndex]; r.Gw == nil && r.Dst != nil && (kind == "bridge" || kind == "veth" && netns.Prefix(r.Dst).IsSingleIP()) {
				found = append(found, netns.Prefix(r.Dst))
			}
		}
		return nil
	})
	return found, err
}
