package network

import (
	"fmt"
	"os"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Modes returns the egress modes that the gateway enforces. A backend supports them if, at Start, it takes its
// interfaces from the network namespace of the PID that it reported.
func Modes() []policy.EgressMode {
	return []policy.EgressMode{policy.EgressPublic, policy.EgressAllowlist, policy.EgressNone}
}

// Filters reports whether a sandbox needs a gateway whatever its network namespace turns out to have.
func Filters(d *policy.Decision) bool {
	return canHaveGateway(d) && d.Network.Watched != policy.EgressOpen
}

func canHaveGateway(d *policy.Decision) bool {
	switch {
	case d.HostNetwork:
		return false
	case d.Backend.Shim != "":
		// The PID that an external shim reports may not be in the container's network namespace.
		return false
	case d.Capabilities.AllowListOnly:
		// Without a network, the workload cannot open a socket.
		return d.Egress != policy.EgressNone
	case d.OnHostKernel():
		return d.Network.Watched != policy.EgressOpen
	default:
		// A backend with its own network stack enforces the mode none by giving the sandbox no interface.
		return d.Egress != policy.EgressNone
	}
}

// Plan returns the configuration of the gateway for the sandbox with the given PID, or nil if it needs no gateway.
// conf is the resolv.conf that the client gave to the workload, and found is the result of Inspect.
func Plan(d *policy.Decision, pid int, conf ResolvConf, found Namespace) *Config {
	if !canHaveGateway(d) {
		return nil
	}

	// A sandbox with its own network stack cannot reach the namespace's loopback interface. If Docker's DNS server
	// listens there, the sandbox needs a gateway to forward its queries even when egress is unrestricted. It needs
	// one too for a link that it cannot take over, in place of which the gateway gives it a veth.
	docker := hasDockerResolver(pid)
	if !Filters(d) && !docker && !found.NeedsRouter {
		return nil
	}

	return &Config{
		Enforced:    d.Egress,
		Network:     d.Network,
		SharedStack: d.OnHostKernel(),
		Docker:      docker,
		Count:       d.Monitor.Needs(policy.EventEgress),
		Conf:        conf,
	}
}

// hasDockerResolver reports whether a UDP socket is bound to DockerResolver in the network namespace of pid.
func hasDockerResolver(pid int) bool {
	// This is how /proc/net/udp shows the local address 127.0.0.11 on a little-endian CPU.
	const localAddress = ": 0B00007F:"
	sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/udp", pid))
	return strings.Contains(string(sockets), localAddress)
}
