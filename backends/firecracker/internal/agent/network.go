package agent

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/netns"
)

// configureNetwork makes the guest's interfaces those that the client set up.
func configureNetwork(interfaces []netns.Interface) error {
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
		links[i].Attrs().Name = want.Name
		if err := errors.Join(netlink.LinkSetName(links[i], want.Name), netns.Configure(links[i], want)); err != nil {
			return fmt.Errorf("configure %s: %w", want.Name, err)
		}
	}
	return nil
}
