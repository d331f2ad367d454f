package network

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
)

// namespaces are the gateway's and the sandbox's network namespaces. The shim keeps both open, since the kernel
// destroys a namespace's veths with it, and the client needs those back even if the gateway is killed.
type namespaces struct{ gateway, sandbox *os.File }

func (n namespaces) close() { _, _ = n.gateway.Close(), n.sandbox.Close() }

func (n namespaces) inGateway(f func() error) error {
	return netns.Do(fmt.Sprintf("/proc/self/fd/%d", n.gateway.Fd()), f)
}

// disconnect takes down the client's interfaces that a gateway which has ended did not give back, since the
// kernel would go on routing through them. It reports whether there were any.
func (g *Gateway) disconnect() (found bool, err error) {
	err = g.namespaces.inGateway(func() error {
		var errs []error
		for _, taken := range g.taken.Interfaces {
			if link, err := netlink.LinkByName(taken.Name); err == nil {
				found = true
				errs = append(errs, netlink.LinkSetDown(link))
			}
		}
		return errors.Join(errs...)
	})
	return found, err
}

// Close waits for a gateway that has been stopped. If that could not restore the sandbox's namespace, as when
// it was killed, Close runs the program again to do so.
func (g *Gateway) Close(ctx context.Context) error {
	g.Wait()
	defer g.namespaces.close()
	if !g.unfinished {
		return nil
	}
	process, orders, reports, err := spawn(g.namespaces)
	if err != nil {
		return err
	}
	defer reports.Close()
	err = json.NewEncoder(orders).Encode(Config{GiveBack: &g.taken})
	_ = orders.Close()
	select {
	case <-process.Done():
	case <-ctx.Done():
		_ = process.Signal(ctx, syscall.SIGKILL)
	}
	if status := process.Wait().Status; status != 0 {
		return errors.Join(fmt.Errorf("%s exited with status %d", Program, status), err)
	}
	return nil
}
