package policy

import (
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy/internal/deepcopy"
)

// Network has the settings that a sandbox's egress mode needs.
type Network struct {
	// Watched is the mode that the audit log checks connections by. It is the
	// one that is enforced, or a stricter one in audit mode and under Learn.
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

	// Secrets and HTTP are the profile's tables of those names. TLS is terminated for their hosts.
	Secrets []Secret   `json:",omitempty"`
	HTTP    []HTTPRule `json:",omitempty"`
	// AuditHTTP is set in audit mode, where a request that HTTP would deny is recorded and passes.
	AuditHTTP bool `json:",omitempty"`
	// CAFile is the host path of more root certificates, in PEM, for the servers whose TLS is terminated.
	CAFile string `json:",omitempty"`
}

// HasProxy reports whether network.proxy is set.
func (n *Network) HasProxy() bool { return n.Proxy.Port != 0 }

// ProfileNetwork returns the enforced mode and the settings that a container with no annotations gets under a profile.
func (p *Policy) ProfileNetwork(profile string) (EgressMode, Network, error) {
	name := foldKey(profile)
	prof := p.profiles[name]
	if prof == nil {
		return EgressNone, Network{}, errors.New(safeLine("there is no profile %s; %s", profile, p.fixProfileName(name)))
	}
	enforced, network := prof.network(floorsOf(prof.Traits).egress, EgressOpen)
	enforced = prof.noneIfEmpty(enforced)
	network.Watched = max(network.Watched, enforced)
	return enforced, network, nil
}

// network returns the mode to enforce, and its settings. floor is that of all the container's traits. requested is the
// strictest mode that its annotations ask for, directly or through a trait, and holds even under learn.
func (p *profile) network(floor, requested EgressMode) (EgressMode, Network) {
	enforced := max(floor, requested)
	watched := max(enforced, p.Egress)
	switch {
	case p.Learn:
		enforced = max(EgressPublic, requested)
		watched = max(EgressAllowlist, requested)
	case !p.AuditOnly:
		enforced = watched
	}
	return enforced, Network{
		Watched:       watched,
		Allow:         slices.Clone(p.Allow),
		Resolvers:     slices.Clone(p.Resolvers),
		Presets:       presetsNamed(p.Presets),
		AllowPrivate:  slices.Clone(p.AllowPrivate),
		Deny:          slices.Clone(p.Deny),
		Learn:         p.Learn && enforced == EgressPublic,
		Proxy:         p.Proxy,
		NoProxy:       slices.Clone(p.NoProxy),
		ProxyAuthFile: p.ProxyAuthFile,
		Secrets:       deepcopy.Of(p.Secrets),
		HTTP:          deepcopy.Of(p.HTTP),
		AuditHTTP:     p.AuditOnly && len(p.HTTP) > 0,
		CAFile:        p.CAFile,
	}
}

// noNetwork returns the settings of a workload whose backend gives it no network. It keeps the secrets, so that the
// workload gets placeholders in place of their values.
func noNetwork(secrets []Secret) Network { return Network{Watched: EgressNone, Secrets: secrets} }

// hasAllowList reports whether a container whose traffic is checked by the given mode has a list that allows something.
func (p *profile) hasAllowList(watched EgressMode) bool {
	return p.noneIfEmpty(watched) == EgressAllowlist
}

// backendWithholdsNetwork reports whether the chosen backend gives the container no network, whatever its egress mode is.
func (a *admission) backendWithholdsNetwork() bool {
	d := a.decision
	if d.Capabilities.AllowListOnly {
		// The host's network namespace can have no gateway.
		return !a.profile.hasAllowList(max(d.Network.Watched, d.Egress)) || d.HostNetwork
	}
	return d.Capabilities.modulesOnly()
}

// withholdNetwork completes a decision for which backendWithholdsNetwork is true.
func (a *admission) withholdNetwork() {
	d := a.decision
	if d.Capabilities.AllowListOnly && (d.Egress != EgressNone || a.emptyAllowList) {
		fix := "list its servers in network.allow of profile " + a.profile.Name
		if d.Network.Watched < EgressAllowlist {
			fix = "set network.egress = 'allowlist' and " + fix
		}
		if d.HostNetwork {
			fix = "give it a network namespace of its own, and an allow-list"
		}
		a.changed("gave it no network, since %s has one only behind an allow-list; to connect it, %s", d.Backend.Name, fix)
	}
	if d.Capabilities.AllowListOnly {
		a.verdict.Changes = slices.DeleteFunc(a.verdict.Changes, func(change string) bool {
			return strings.HasPrefix(change, leftEgress)
		})
	}
	d.Egress = EgressNone
	d.Network = noNetwork(d.Network.Secrets)
}

// noneIfEmpty turns an allow-list that allows nothing into the mode none.
func (p *profile) noneIfEmpty(mode EgressMode) EgressMode {
	if mode == EgressAllowlist && len(p.Allow)+len(p.Presets)+len(p.AllowPrivate) == 0 && !p.Learn {
		return EgressNone
	}
	return mode
}

// declaredEgress returns the mode that the profile and its traits ask for, which audit mode may then relax.
func (p *profile) declaredEgress() EgressMode {
	if p.Learn {
		return EgressPublic
	}
	return max(p.Egress, floorsOf(p.Traits).egress)
}

// leftEgress starts the change that audit mode makes to the egress mode.
const leftEgress = "left egress "

// chooseEgress takes the strictest mode that anything asks for.
func (a *admission) chooseEgress() {
	enforced, network := a.profile.network(a.floors.egress, a.overrides.strictestEgress())
	if network.Watched > enforced && !a.profile.Learn {
		a.changed(leftEgress+"%s in place of %s (audit mode)", enforced, network.Watched)
	}
	a.decision.Egress = a.profile.noneIfEmpty(enforced)
	a.decision.Network = network
	a.emptyAllowList = a.decision.Egress != enforced
}

// restriction names a setting that restricts the container's traffic, or is empty if none does. All but the mode
// need the gateway in audit mode too, where the mode itself can be open.
func (d *Decision) restriction() string {
	switch {
	case d.Egress != EgressOpen:
		return "egress " + d.Egress.String()
	case len(d.Network.Deny) > 0:
		return "network.deny"
	case d.Network.HasProxy():
		return "network.proxy"
	case len(d.Network.Secrets) > 0:
		return "secrets"
	case len(d.Network.HTTP) > 0:
		return "http rules"
	}
	return ""
}

// finishLearning flags network.learn among the changes. The pod's mode may have ended it since chooseEgress.
func (a *admission) finishLearning() {
	d := a.decision
	d.Network.Learn = d.Network.Learn && d.Egress == EgressPublic
	switch {
	case !a.profile.Learn:
	case d.Network.Learn:
		a.changed("left egress public in place of allowlist (network.learn)")
	default:
		a.changed("ignored network.learn, because an annotation asks for egress %s", d.Egress)
	}
}

// finishNetwork adds what depends on the container's pod, namespaces and files.
func (a *admission) finishNetwork() {
	if a.backendWithholdsNetwork() {
		a.withholdNetwork()
		return
	}
	a.finishLearning()
	// No client's spec lists its published ports, so this is said whether or not it has any.
	if a.emptyAllowList {
		a.changed("gave it loopback alone, since the allow-list is empty, so no published port can be reached either; "+
			"to connect it, add an entry to network.allow of profile %s and start it again", a.profile.Name)
	}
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
	if a.decision.restriction() == "" || isolation != IsolationContainer {
		return ""
	}
	return a.heldAmong(networkCapabilities)
}

func (a *admission) checkExecEgress() {
	if a.process.Capabilities == nil {
		return // It inherits its container's capabilities, which have been checked.
	}
	if held := a.egressBypassCapabilities(a.decision.Backend.Isolation); held != "" {
		a.refuse("floor.capability", "%s cannot be enforced on %s against an exec with %s; "+
			"run it without --privileged", a.decision.restriction(), a.decision.Backend.Name, held)
	}
}
