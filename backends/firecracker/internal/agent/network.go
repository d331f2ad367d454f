package agent

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// configureNetwork gives the guest's virtio-net devices the names, addresses and routes of the host's interfaces.
func configureNetwork(interfaces []netns.Interface) error {
	if err := netns.LoopbackUp(); err != nil {
		return err
	}
	if len(interfaces) == 0 {
		return nil
	}
	links, err := ethernetDevices()
	if err != nil {
		return err
	}
	if len(links) != len(interfaces) {
		return fmt.Errorf("the guest has %d interfaces in place of %d", len(links), len(interfaces))
	}

	// The kernel may have given one device the name that another is to get, so all get temporary names first.
	for i, link := range links {
		if err := netlink.LinkSetName(link, fmt.Sprint("unnamed", i)); err != nil {
			return err
		}
	}
	for i, want := range interfaces {
		if err := configureLink(links[i], want); err != nil {
			return fmt.Errorf("configure %s: %w", want.Name, err)
		}
	}
	return nil
}

// ethernetDevices returns the guest's Ethernet devices by ifindex, which is the order in which the host added them.
func ethernetDevices() ([]netlink.Link, error) {
	links, err := netlink.LinkList()
	if err != nil {
		return nil, err
	}
	links = slices.DeleteFunc(links, func(l netlink.Link) bool {
		return l.Type() != "device" || l.Attrs().EncapType != "ether"
	})
	slices.SortFunc(links, func(a, b netlink.Link) int { return a.Attrs().Index - b.Attrs().Index })
	return links, nil
}

func configureLink(link netlink.Link, want netns.Interface) error {
	link.Attrs().Name = want.Name
	mac, err := net.ParseMAC(want.MAC)
	if err != nil {
		return err
	}
	if err := netlink.LinkSetHardwareAddr(link, mac); err != nil {
		return err
	}
	if err := netlink.LinkSetName(link, want.Name); err != nil {
		return err
	}
	return netns.Configure(link, want)
}

// dial connects a stream to a TCP port on localhost, over IPv4 or else IPv6.
func (a *Agent) dial(ctx context.Context, r protocol.DialRequest) error {
	stream, err := a.streams.take(ctx, r.Stream)
	if err != nil {
		return err
	}
	port := strconv.Itoa(int(r.Port))
	conn, err := net.Dial("tcp4", "127.0.0.1:"+port)
	if err != nil {
		conn, err = net.Dial("tcp6", "[::1]:"+port)
	}
	if err != nil {
		_ = stream.Close()
		return err
	}
	go netns.Relay(stream, conn)
	return nil
}
