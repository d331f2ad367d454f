package gateway

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// ownGroup is the device group of the veths that the gateway makes, at both ends.
const ownGroup = 0xb01c

// splice is one of the client's interfaces. That one moves here and is the
// outer link. The inner link leads to a copy of it in the sandbox's namespace.
type splice struct {
	netns.Interface
	inner netlink.Link
}

// global returns the sandbox's addresses on the interface that can be routed.
func (s *splice) global() []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(s.Addresses), func(p netip.Prefix) bool { return p.Addr().Is6() && p.Addr().IsLinkLocalUnicast() })
}

// subnets returns the sandbox's addresses, each with the length of its subnet.
func (g *gateway) subnets() (all []netip.Prefix) {
	for _, s := range g.splices {
		all = append(all, s.global()...)
	}
	return all
}

// ownAddresses leaves IPv6 out unless the sandbox has it, since the kernel may not.
func (g *gateway) ownAddresses() []netip.Addr {
	if slices.ContainsFunc(g.subnets(), func(p netip.Prefix) bool { return p.Addr().Is6() }) {
		return []netip.Addr{network.Address4, network.Address6}
	}
	return []netip.Addr{network.Address4}
}

func single(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) }

func inSandbox(f func() error) error { return netns.Do(network.SandboxNamespace, f) }

func (g *gateway) takeInterfaces() error {
	return inSandbox(func() error {
		links, err := netns.ConfiguredLinks()
		if err != nil {
			return err
		}
		for _, link := range links {
			described, err := netns.Describe(link)
			if err == nil {
				err = moveLink(link, ownNamespace)
			}
			if err != nil {
				return fmt.Errorf("take the %s interface %s from the sandbox: %w", link.Type(), link.Attrs().Name, err)
			}
			g.splices = append(g.splices, &splice{Interface: described})
		}
		return nil
	})
}

// ownNamespace is opened before any thread has left it.
var ownNamespace, _ = os.Open("/proc/self/ns/net")

func moveLink(link netlink.Link, to *os.File) error { return netlink.LinkSetNsFd(link, int(to.Fd())) }

func innerLinkName(index int) string { return fmt.Sprint("bulkhead-in", index) }

// connect makes the inner link and the sandbox's copy.
func (s *splice) connect(index int, own []netip.Addr) error {
	mac, err := net.ParseMAC(s.MAC)
	if err != nil || len(mac) != 6 {
		mac = randomMAC() // the client's is no Ethernet link
	}
	innerName, innerMAC := innerLinkName(index), randomMAC()
	err = inSandbox(func() error {
		copied := &netlink.Veth{
			LinkAttrs: netlink.LinkAttrs{Name: s.Name, HardwareAddr: mac, MTU: s.MTU, Group: ownGroup, TxQLen: -1},
			PeerName:  innerName, PeerHardwareAddr: innerMAC, PeerNamespace: netlink.NsFd(ownNamespace.Fd()), PeerTxQLen: -1,
		}
		if err := netlink.LinkAdd(copied); err != nil {
			return err
		}
		return configure(copied, s.asSeenInside(innerMAC.String()))
	})
	if err != nil {
		return err
	}
	if s.inner, err = netlink.LinkByName(innerName); err != nil {
		return err
	}
	inner := netns.Interface{Name: innerName, MTU: s.MTU, Neighbours: map[netip.Addr]string{}}
	for _, a := range own {
		inner.Addresses = append(inner.Addresses, single(a))
	}
	for _, p := range s.global() {
		inner.Neighbours[p.Addr()] = mac.String()
	}
	return errors.Join(netlink.LinkSetGroup(s.inner, ownGroup), sysctl("ipv4/conf/"+innerName+"/proxy_arp", "1"),
		sysctl("ipv4/neigh/"+innerName+"/proxy_delay", "0"), configure(s.inner, inner))
}

// asSeenInside returns the settings of the copy. The gateway answers ARP for
// every address, so IPv4 stays as it was. IPv6 has no such thing, and so all of
// it goes through one router.
func (s *splice) asSeenInside(innerMAC string) netns.Interface {
	router := netip.MustParseAddr("fe80::1")
	inside := s.Interface
	inside.Neighbours = map[netip.Addr]string{}
	inside.Routes = append(slices.Clone(s.Routes), netns.Route{To: single(network.Address4), Scope: unix.RT_SCOPE_LINK})
	for i, r := range inside.Routes {
		if r.To.Addr().Is6() && !r.To.Addr().IsLinkLocalUnicast() {
			inside.Routes[i].Gateway, inside.Neighbours[router] = router, innerMAC
		}
	}
	for neighbour := range maps.Keys(s.Neighbours) {
		inside.Neighbours[neighbour] = innerMAC
	}
	return inside
}

func configure(link netlink.Link, want netns.Interface) error {
	if slices.ContainsFunc(want.Addresses, func(p netip.Prefix) bool { return p.Addr().Is6() }) {
		if err := errors.Join(sysctl("ipv6/conf/"+want.Name+"/accept_dad", "0"), sysctl("ipv6/conf/"+want.Name+"/disable_ipv6", "0")); err != nil {
			return err
		}
	}
	return netns.Configure(link, want)
}

func configureByName(want netns.Interface) (netlink.Link, error) {
	link, err := netlink.LinkByName(want.Name)
	if err != nil {
		return nil, err
	}
	return link, configure(link, want)
}

func randomMAC() net.HardwareAddr {
	mac := make(net.HardwareAddr, 6)
	rand.Read(mac)
	mac[0] = mac[0]&^1 | 2 // unicast, and locally administered
	return mac
}

// sysctl sets a value in the calling thread's network namespace.
func sysctl(name, value string) error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }

// watchInterfaces removes each interface that the client adds later, since it
// would lead round the gateway. Clients add one before they bring it up. A sandbox
// with a stack of its own takes the interfaces that it finds as it boots, which is after this.
func (g *gateway) watchInterfaces() error {
	if g.Enforced == policy.EgressOpen {
		return nil
	}
	updates := make(chan netlink.LinkUpdate, 64)
	g.run("watch the sandbox's interfaces", func() error {
		for update := range updates {
			if update.Header.Type == unix.RTM_NEWLINK {
				if err := inSandbox(func() error { return g.evict(update.Link) }); err != nil {
					return err
				}
			}
		}
		return errors.New("the kernel stopped telling of them")
	})
	return inSandbox(func() error {
		err := netlink.LinkSubscribe(updates, nil)
		links, listErr := netns.ConfiguredLinks()
		for _, link := range links {
			err = errors.Join(err, g.evict(link))
		}
		return errors.Join(err, listErr)
	})
}

func (g *gateway) evict(link netlink.Link) error {
	attrs := link.Attrs()
	if g.leaving.Load() || attrs.Group == ownGroup || attrs.Flags&net.FlagLoopback != 0 {
		return nil
	}
	if !g.SharedStack && link.Type() == "tuntap" && strings.HasPrefix(attrs.Name, "bulkhead") {
		return nil // a VM's TAP device, which leads to one of the gateway's veths
	}
	err := netlink.LinkDel(link)
	if _, lookErr := netlink.LinkByIndex(attrs.Index); lookErr == nil {
		err = netlink.LinkSetDown(link) // hardware, or a tunnel that every namespace has
	} else if err == nil {
		g.log.note(network.Attempt{Action: network.Blocked, Detail: "removed the interface " + attrs.Name + ", which was added after the start"})
	}
	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

// giveBack leaves the sandbox's namespace as the client made it, for the client's
// own clean-up or its next container. While a process is still in there, the
// interfaces stay in the gateway's namespace instead.
func (g *gateway) giveBack() error {
	if occupied() {
		return nil
	}
	g.leaving.Store(true)
	sandbox, err := os.Open(network.SandboxNamespace)
	if err != nil {
		return err
	}
	defer sandbox.Close()
	err = g.removeFence()
	for _, s := range g.splices {
		if s.inner != nil {
			err = errors.Join(err, netlink.LinkDel(s.inner))
		}
		outer, missing := netlink.LinkByName(s.Name)
		if missing != nil {
			continue // the client has removed its end
		}
		err = errors.Join(err, moveLink(outer, sandbox), inSandbox(func() error {
			_, err := configureByName(s.Interface)
			return err
		}))
	}
	return err
}

func (g *gateway) taken() *netns.MovedInterfaces {
	taken := &netns.MovedInterfaces{}
	for _, s := range g.splices {
		taken.Interfaces = append(taken.Interfaces, s.Interface)
	}
	return taken
}

// giveBackForAnother does the clean-up of a gateway that has ended, in the namespace that it has left.
func giveBackForAnother(taken *netns.MovedInterfaces) error {
	g := &gateway{}
	for index, described := range taken.Interfaces {
		inner, _ := netlink.LinkByName(innerLinkName(index)) // under egress none there is none
		g.splices = append(g.splices, &splice{Interface: described, inner: inner})
	}
	err := inSandbox(func() (err error) {
		g.fence, err = newRuleset()
		return err
	})
	if err != nil {
		return err
	}
	return g.giveBack()
}

func occupied() bool {
	namespaces, _ := filepath.Glob("/proc/[0-9]*/task/[0-9]*/ns/net")
	self := fmt.Sprintf("/proc/%d/", os.Getpid())
	target, err := os.Stat(network.SandboxNamespace)
	return err != nil || slices.ContainsFunc(namespaces, func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && os.SameFile(info, target) && !strings.HasPrefix(path, self)
	})
}
