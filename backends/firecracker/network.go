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

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// Each interface that the client created, usually a veth, is paired with a TAP device. A tc mirred filter on each of the
// two redirects what it receives to the other. The guest takes over the interface's MAC and IP addresses, so the rest of
// the network sees no difference.

func tapName(index int) string { return fmt.Sprint("bulkhead", index) }

// addTaps pairs each interface that is now in the machine's network namespace with a TAP device, and sets m.taps.
// It returns the configuration for the guest's interfaces.
func (m *machine) addTaps() (interfaces []netns.Interface, err error) {
	if !m.hasNetwork {
		return nil, nil
	}
	err = netns.Do(netns.Of(m.Pid()), func() error {
		links, err := netns.ConfiguredLinks()
		if err != nil {
			return err
		}
		for _, link := range links {
			name := link.Attrs().Name
			if link.Attrs().EncapType != "ether" || link.Type() == "tuntap" {
				return fmt.Errorf("%s is a %s interface, which a VM cannot take; use a veth", name, link.Type())
			}
			described, err := netns.Describe(link)
			if err != nil {
				return err
			}
			if err := m.addTap(link); err != nil {
				return fmt.Errorf("pair %s with a TAP device: %w", name, err)
			}
			interfaces = append(interfaces, described)
		}
		return nil
	})
	return interfaces, err
}

// addTap pairs link with a new TAP device. It records the link first, so that a crash leaves nothing that is not on record.
func (m *machine) addTap(link netlink.Link) error {
	name := tapName(len(m.record.Tapped))
	m.record.Tapped = append(m.record.Tapped, link.Attrs().Name)
	if err := m.record.save(m.dir); err != nil {
		return err
	}

	uid := uint32(m.uid()) //nolint:gosec // firstUID plus a PID fits in 31 bits.
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: name},
		Mode:      netlink.TUNTAP_MODE_TAP,
		Flags:     netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
		Owner:     uid,
		Group:     uid,
	}
	if err := netlink.LinkAdd(tap); err != nil {
		return err
	}
	m.taps = append(m.taps, name)

	if err := netlink.LinkSetMTU(tap, link.Attrs().MTU); err != nil {
		return err
	}
	if err := netlink.LinkSetUp(tap); err != nil {
		return err
	}
	if err := redirect(link, tap); err != nil {
		return err
	}
	return redirect(tap, link)
}

// redirect sends every packet that one link receives out of another.
func redirect(from, to netlink.Link) error {
	qdisc := netns.Ingress(from)
	if err := netlink.QdiscAdd(qdisc); err != nil {
		return fmt.Errorf("add an ingress qdisc: %w", err)
	}
	return netlink.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: from.Attrs().Index, Parent: qdisc.Handle, Protocol: unix.ETH_P_ALL},
		Actions:     []netlink.Action{netlink.NewMirredAction(to.Attrs().Index)},
	})
}

// disconnect takes the TAP devices down, so that no packet leaves or reaches the guest.
func (m *machine) disconnect(ctx context.Context) error {
	if len(m.taps) == 0 {
		return nil
	}
	return netns.Do(netns.Of(m.Pid()), func() error {
		// If Firecracker has exited and its PID has been reused, this is another process's namespace. Signal uses a
		// pidfd, so it fails in that case.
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

// removeTaps undoes addTaps in a network namespace that outlives its machine. It goes on after an error.
func removeTaps(netnsPath string, tapped []string) error {
	if netnsPath == "" || len(tapped) == 0 {
		return nil
	}
	err := netns.Do(netnsPath, func() error {
		var errs []error
		for i, name := range tapped {
			tap, err := netlink.LinkByName(tapName(i))
			if err != nil {
				// The device was never created, or the path now leads to another namespace.
				continue
			}
			if link, err := netlink.LinkByName(name); err == nil {
				_ = netlink.QdiscDel(netns.Ingress(link))
			}
			errs = append(errs, netlink.LinkDel(tap))
		}
		return errors.Join(errs...)
	})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EINVAL) {
		// The client has removed the namespace.
		return nil
	}
	return err
}

// Dial connects to a TCP port on the guest's localhost.
func (c *container) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	if isClosed(c.exited) {
		return nil, os.ErrProcessDone
	}
	if !c.running.Load() {
		return nil, errNotStarted
	}

	key, conn, err := c.machine.openStream(ctx)
	if err != nil {
		return nil, err
	}
	if _, err := call(ctx, c.machine, protocol.Dial, protocol.DialRequest{Stream: key, Port: port}); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
