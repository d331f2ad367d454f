package policy

import (
	"io/fs"
	"net/netip"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Network has the settings that a sandbox's egress mode needs.
type Network struct {
	// Watched is the mode that the audit log checks connections by. It is the
	// one that is enforced, or in audit mode the stricter one of the profile.
	Watched EgressMode
	Allow   []Destination
	// Resolvers are DNS servers. An empty list means those of the host.
	Resolvers []netip.Addr
	// ResolvConf is where /etc/resolv.conf leads in the container. It is empty
	// unless a file can be mounted there without hiding part of a volume.
	ResolvConf string

	// Presets are the lists that network.presets names. Their entries count as those of Allow do.
	Presets []Preset `json:",omitempty"`
	// AllowPrivate is like Allow, but its names may resolve to private addresses.
	AllowPrivate []Destination `json:",omitempty"`
	// Deny wins over every other setting.
	Deny []Destination `json:",omitempty"`
	// Learn is whether public addresses are reachable in order to record what an allow-list would need. The enforced
	// mode is then public, and Watched is allowlist.
	Learn bool `json:",omitempty"`

	// Proxy is the HTTP proxy that allowed TCP goes through: a name or a single address, with a port. It is the zero
	// value if there is none.
	Proxy Destination `json:",omitzero"`
	// NoProxy has the destinations that are connected to directly. It allows nothing by itself.
	NoProxy []Destination `json:",omitempty"`
	// ProxyAuthFile is the host path of a file that holds USER:PASSWORD for the proxy.
	ProxyAuthFile string `json:",omitempty"`
}

// HasProxy reports whether network.proxy is set.
func (n *Network) HasProxy() bool { return n.Proxy.Port != 0 }

// Preset is a named list of destinations that ships with bulkhead.
type Preset struct {
	Name    string        `json:"name"`
	Entries []Destination `json:"entries"`
}

// chooseEgress takes the strictest mode that anything asks for.
func (a *admission) chooseEgress() {
	egress := max(a.floors.egress, a.overrides.egress)
	watched := max(egress, a.profile.Egress)
	if a.profile.AuditOnly && watched > egress {
		a.changed("left egress %s in place of %s (audit mode)", egress, watched)
	} else {
		egress = watched
	}
	if egress == EgressAllowlist && len(a.profile.Allow) == 0 {
		egress = EgressNone
	}
	a.decision.Egress = egress
	a.decision.Network = Network{
		Watched:   watched,
		Allow:     slices.Clone(a.profile.Allow),
		Resolvers: slices.Clone(a.profile.Resolvers),
	}
}

// finishNetwork adds what depends on the container's pod, namespaces and files.
func (a *admission) finishNetwork() {
	n := &a.decision.Network
	n.Watched = max(n.Watched, a.decision.Egress)
	if slices.ContainsFunc(a.shared, func(ns sharedNamespace) bool { return ns.Type == specs.NetworkNamespace }) {
		n.Watched = a.decision.Egress // The traffic in a shared namespace is not this container's alone.
	}
	conf := a.files.resolve("/etc/resolv.conf")
	if conf.err != nil {
		return
	}
	entry, mount, err := a.files.entry(conf.path)
	isBound := mount != RootFS && IsBind(a.Spec.Mounts[mount]) && a.files.destinations[mount].path == conf.path
	if (mount == RootFS || isBound) && (err != nil || entry.Mode&fs.ModeType == 0) {
		n.ResolvConf = conf.path
	}
}

// networkCapabilities let a process on the host's kernel reconfigure its network namespace, or leave it.
var networkCapabilities = []string{"CAP_NET_ADMIN", "CAP_SYS_ADMIN"}

// egressBypassCapabilities lists the process's capabilities that could bypass the egress mode at the given isolation.
func (a *admission) egressBypassCapabilities(isolation Isolation) string {
	if a.decision.Egress == EgressOpen || isolation != IsolationContainer {
		return ""
	}
	if a.process.Capabilities == nil {
		return "every capability"
	}
	held := heldCapabilities(a.process.Capabilities)
	return shortList(slices.DeleteFunc(held, func(name string) bool { return !slices.Contains(networkCapabilities, name) }))
}

func (a *admission) checkExecEgress() {
	if a.process.Capabilities == nil {
		return // It inherits its container's capabilities, which have been checked.
	}
	if held := a.egressBypassCapabilities(a.decision.Backend.Isolation); held != "" {
		a.refuse("floor.capability", "egress %s cannot be enforced on %s against an exec with %s; "+
			"run it without --privileged", a.decision.Egress, a.decision.Backend.Name, held)
	}
}
