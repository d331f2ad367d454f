package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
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
	// The kernel numbers the devices in the order in which the host added them.
	links = slices.DeleteFunc(links, func(l netlink.Link) bool { return l.Type() != "device" || l.Attrs().EncapType != "ether" })
	slices.SortFunc(links, func(a, b netlink.Link) int { return a.Attrs().Index - b.Attrs().Index })
	if len(links) != len(interfaces) {
		return fmt.Errorf("the guest has %d interfaces in place of %d", len(links), len(interfaces))
	}
	// Its own names may be ones that other interfaces are to get.
	for i, link := range links {
		if err := netlink.LinkSetName(link, fmt.Sprint("unnamed", i)); err != nil {
			return err
		}
	}
	for i, want := range interfaces {
		links[i].Attrs().Name = want.Name
		mac, err := net.ParseMAC(want.MAC)
		if err := errors.Join(err, netlink.LinkSetHardwareAddr(links[i], mac), netlink.LinkSetName(links[i], want.Name), netns.Configure(links[i], want)); err != nil {
			return fmt.Errorf("configure %s: %w", want.Name, err)
		}
	}
	return nil
}

func (a *Agent) dial(ctx context.Context, c wire.Connection) error {
	stream, err := a.streams.take(ctx, c.Stream)
	if err != nil {
		return err
	}
	port := strconv.Itoa(int(c.Port))
	conn, err := net.Dial("tcp4", "127.0.0.1:"+port)
	if err != nil {
		conn, err = net.Dial("tcp6", "[::1]:"+port)
	}
	if err != nil {
		return errors.Join(err, stream.Close())
	}
	go netns.Relay(stream, conn)
	return nil
}
