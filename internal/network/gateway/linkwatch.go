package gateway

import (
	"errors"
	"net"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// watchLinks removes every interface that is added to the sandbox's namespace from now on, as by `docker network
// connect`, because its traffic would bypass the gateway.
//
// Clients add an interface before they bring it up, so RTM_NEWLINK arrives before it carries traffic. A sandbox with
// its own network stack takes the interfaces that it finds when it boots, which is after this function has returned.
func (g *gateway) watchLinks() error {
	if g.Enforced == policy.EgressOpen {
		return nil
	}

	updates := make(chan netlink.LinkUpdate, 64)
	g.supervise("watch the sandbox's interfaces", func() error { return g.handleLinkUpdates(updates) })

	return inSandbox(func() error {
		if err := netlink.LinkSubscribe(updates, nil); err != nil {
			return err
		}
		// An interface may have been added between moveInterfacesOut and the subscription.
		links, err := netns.ConfiguredLinks()
		if err != nil {
			return err
		}
		for _, link := range links {
			if err := g.removeIfUnexpected(link); err != nil {
				return err
			}
		}
		return nil
	})
}

func (g *gateway) handleLinkUpdates(updates <-chan netlink.LinkUpdate) error {
	for update := range updates {
		if update.Header.Type != unix.RTM_NEWLINK {
			continue
		}
		if err := inSandbox(func() error { return g.removeIfUnexpected(update.Link) }); err != nil {
			return err
		}
	}
	return errors.New("the netlink subscription ended")
}

// isExpected reports whether a link may stay in the sandbox's namespace.
func (g *gateway) isExpected(link netlink.Link) bool {
	attrs := link.Attrs()
	if g.restoring.Load() || attrs.Group == vethGroup || attrs.Flags&net.FlagLoopback != 0 {
		return true
	}
	// A VM's TAP device is joined to one of the gateway's veths by tc mirred, so its traffic is filtered.
	return !g.SharedStack && link.Type() == "tuntap" && strings.HasPrefix(attrs.Name, "bulkhead")
}

// removeIfUnexpected deletes a link that bypasses the gateway. It must run in the sandbox's namespace.
func (g *gateway) removeIfUnexpected(link netlink.Link) error {
	if g.isExpected(link) {
		return nil
	}

	err := netlink.LinkDel(link)
	_, lookupErr := netlink.LinkByIndex(link.Attrs().Index)
	stillExists := lookupErr == nil
	if stillExists {
		// A physical device cannot be deleted, and neither can a fallback tunnel such as tunl0, which every namespace has.
		err = netlink.LinkSetDown(link)
	} else if err == nil {
		g.reports.attempt(network.Attempt{
			Action: network.Blocked,
			Detail: "removed the interface " + link.Attrs().Name + ", which was added after the start",
		})
	}

	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}
