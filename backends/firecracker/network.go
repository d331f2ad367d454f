package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// Each interface that the client made is joined to a tap: what arrives on one
// is sent out of the other. The guest takes the interface's hardware address
// and its addresses, so the rest of the network sees no difference.

func tapName(index int) string { return fmt.Sprint("bulkhead", index) }

// wire gives the machine the interfaces that are in its namespace now.
func (m *machine) wire() (interfaces []netns.Interface, taps []string, err error) {
	if !m.wired {
		return nil, nil, nil
	}
	err = netns.Do(netns.Of(m.Pid()), func() error {
		links, err := netns.ConfiguredLinks()
		if err != nil {
			return err
		}
		var tapped []string
		for _, link := range links {
			attrs := link.Attrs()
			if attrs.EncapType != "ether" || link.Type() == "tuntap" {
				return fmt.Errorf("%s is a %s interface, which a VM cannot take; use a veth", attrs.Name, link.Type())
			}
			described, err := netns.Describe(link)
			if err != nil {
				return err
			}
			tap := tapName(len(tapped))
			tapped = append(tapped, attrs.Name)
			if err := errors.Join(m.save(tapped), addTap(tap, link, m.uid())); err != nil {
				return fmt.Errorf("join %s to a tap: %w", attrs.Name, err)
			}
			interfaces, taps = append(interfaces, described), append(taps, tap)
		}
		return nil
	})
	return interfaces, taps, err
}

func addTap(name string, link netlink.Link, uid int) error {
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: name}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
		Owner: uint32(uid), Group: uint32(uid), //nolint:gosec // It is a user ID.
	}
	if err := netlink.LinkAdd(tap); err != nil {
		return err
	}
	return errors.Join(netlink.LinkSetMTU(tap, link.Attrs().MTU), netlink.LinkSetUp(tap), redirect(link, tap), redirect(tap, link))
}

func redirect(from, to netlink.Link) error {
	queue := netns.Ingress(from)
	if err := netlink.QdiscAdd(queue); err != nil {
		return fmt.Errorf("add an ingress queue: %w", err)
	}
	return netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: from.Attrs().Index, Parent: queue.Handle, Protocol: unix.ETH_P_ALL},
		Actions:     []netlink.Action{netlink.NewMirredAction(to.Attrs().Index)},
	})
}

// disconnect takes the taps down, so that no packet leaves or reaches the guest.
func (m *machine) disconnect(ctx context.Context) error {
	if len(m.taps) == 0 {
		return nil
	}
	return netns.Do(netns.Of(m.Pid()), func() error {
		// If Firecracker has exited, its PID may have led to another process's namespace.
		if err := m.Signal(ctx, 0); err != nil {
			return err
		}
		for _, name := range m.taps {
			tap, err := netlink.LinkByName(name)
			if err != nil {
				return err
			}
			if err := netlink.LinkSetDown(tap); err != nil {
				return err
			}
		}
		return nil
	})
}

// Dial connects to a TCP port on the guest's localhost.
func (c *container) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	select {
	case <-c.exited:
		return nil, os.ErrProcessDone
	default:
	}
	if !c.running.Load() {
		return nil, errNotStarted
	}
	key, conn, err := c.machine.stream(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := ask(ctx, c, wire.Dial, wire.Connection{Stream: key, Port: port}); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// unwire gives the interfaces back to a namespace that outlives its machine.
func unwire(namespace string, tapped []string) error {
	if namespace == "" || len(tapped) == 0 {
		return nil
	}
	err := netns.Do(namespace, func() (err error) {
		for i, name := range tapped {
			tap, missing := netlink.LinkByName(tapName(i))
			if missing != nil {
				continue // it was never made, or the path leads to another namespace by now
			}
			if link, missing := netlink.LinkByName(name); missing == nil {
				_ = netlink.QdiscDel(netns.Ingress(link))
			}
			err = errors.Join(err, netlink.LinkDel(tap))
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EINVAL) {
		return nil // the client has removed the namespace
	}
	return err
}
