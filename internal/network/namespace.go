package network

import (
	"fmt"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network/redirects"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Namespace is what a client has put into a network namespace that a sandbox with its own network stack cannot use as it is.
type Namespace struct {
	// Redirects describes the netfilter rules that send connections to a proxy. The sandbox's packets would not meet them.
	Redirects []string
	// NeedsRouter is whether a link is not ordinary Ethernet, which is all that gVisor and a VM can take over.
	NeedsRouter bool
}

// TakesOverLinks reports whether a sandbox connects a network stack of its own to the links of its namespace.
func TakesOverLinks(d *policy.Decision) bool {
	ownStack := !d.OnHostKernel() && d.Capabilities.LinuxPrograms
	// The PID that an external shim reports may not be in the container's network namespace.
	return ownStack && d.Backend.Shim == "" && !d.HostNetwork && d.Egress != policy.EgressNone
}

// Inspect examines the network namespace of pid.
func Inspect(pid int) (found Namespace, err error) {
	err = netns.Do(netns.Of(pid), func() error {
		if found.Redirects, err = redirects.Find(); err != nil {
			return err
		}
		found.NeedsRouter, err = needsRouter()
		return err
	})
	if err != nil {
		return Namespace{}, fmt.Errorf("examine the sandbox's network namespace: %w", err)
	}
	return found, nil
}

func needsRouter() (bool, error) {
	links, err := netns.ConfiguredLinks()
	if err != nil {
		return false, err
	}
	for _, link := range links {
		if netns.IsOrdinaryEthernet(link) {
			continue
		}
		// gVisor skips a link that has no address.
		addresses, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		if err != nil || len(addresses) > 0 {
			return true, err
		}
	}
	return false, nil
}
