package gateway

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

// restoreInterfaces returns the sandbox's namespace to the state in which the client made it, for the client's own
// clean-up or for its next container. It continues after an error, to restore as much as it can.
//
// It does nothing while a process is still in that namespace, because that process would get an unfiltered network.
func (g *gateway) restoreInterfaces() error {
	if sandboxNamespaceInUse() {
		return nil
	}
	g.restoring.Store(true)

	sandboxNamespace, err := os.Open(network.SandboxNamespace)
	if err != nil {
		return err
	}
	defer sandboxNamespace.Close()

	var errs []error
	errs = append(errs, g.removeSandboxRules())
	for _, pair := range g.links {
		// Deleting the inner link deletes its peer too, which frees the interface's name in the sandbox's namespace.
		if pair.inner != nil {
			errs = append(errs, netlink.LinkDel(pair.inner))
		}
		errs = append(errs, pair.moveOuterBack(sandboxNamespace))
	}
	return errors.Join(errs...)
}

// moveOuterBack moves the client's interface back to the sandbox's namespace, and configures it as it was.
func (p *linkPair) moveOuterBack(sandboxNamespace *os.File) error {
	outer, err := netlink.LinkByName(p.Name)
	if err != nil {
		return nil //nolint:nilerr // The client has deleted its end of the veth, which deleted this end.
	}
	if err := moveLink(outer, sandboxNamespace); err != nil {
		return err
	}
	return inSandbox(func() error {
		_, err := configureLinkByName(p.Interface)
		return err
	})
}

// movedInterfaces returns what the shim keeps for restoreAfterCrash.
func (g *gateway) movedInterfaces() *network.MovedInterfaces {
	moved := &network.MovedInterfaces{}
	for _, pair := range g.links {
		moved.Interfaces = append(moved.Interfaces, pair.Interface)
	}
	return moved
}

// restoreAfterCrash does the clean-up of an earlier gateway that exited without it. The shim has kept that gateway's
// network namespace open, and has started this process in it.
func restoreAfterCrash(moved *network.MovedInterfaces) error {
	g := &gateway{}
	for i, config := range moved.Interfaces {
		inner, _ := netlink.LinkByName(innerLinkName(i)) // There is no inner link in egress mode none.
		g.links = append(g.links, &linkPair{Interface: config, inner: inner})
	}

	// A new nftTable replaces any that the earlier gateway left, so removing it succeeds whether or not there was one.
	err := inSandbox(func() (err error) {
		g.sandboxRules, err = newNFTTable()
		return err
	})
	if err != nil {
		return err
	}
	return g.restoreInterfaces()
}

// sandboxNamespaceInUse reports whether a thread of another process is in the sandbox's network namespace. It also
// returns true if the namespace cannot be examined.
func sandboxNamespaceInUse() bool {
	paths, _ := filepath.Glob("/proc/[0-9]*/task/[0-9]*/ns/net") // Only a malformed pattern fails.
	sandbox, err := os.Stat(network.SandboxNamespace)
	if err != nil {
		return true
	}

	ownProcDir := fmt.Sprintf("/proc/%d/", os.Getpid())
	for _, path := range paths {
		if strings.HasPrefix(path, ownProcDir) {
			continue
		}
		if namespace, err := os.Stat(path); err == nil && os.SameFile(namespace, sandbox) {
			return true
		}
	}
	return false
}
