package proxy

import (
	"context"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// maxPassedFlows bounds the forwarded flows whose names are remembered.
const maxPassedFlows = 4096

// remote is the far end of a flow.
type remote struct {
	Protocol uint8
	Address  netip.AddrPort
}

func remoteOf(flow packet.Flow) remote {
	return remote{Protocol: flow.Protocol, Address: flow.Destination}
}

// destination is where a flow goes, with the name that the sandbox found it by.
type destination struct {
	remote
	// name is empty if no name has resolved to the address.
	name string
	// synthetic is whether the address is one that the proxy made up for name. actual then has the name's addresses, if it
	// resolves on this host.
	synthetic bool
	actual    []netip.Addr
}

// targets returns each place that a connection to the destination could end up at.
func (d destination) targets() []egress.Target {
	addresses := []netip.Addr{d.Address.Addr()}
	if d.synthetic {
		addresses = d.actual
	}
	if len(addresses) == 0 {
		return []egress.Target{{Name: d.name, Port: d.Address.Port()}}
	}

	targets := make([]egress.Target, len(addresses))
	for i, address := range addresses {
		targets[i] = egress.Target{Name: d.name, Address: address, Port: d.Address.Port()}
	}
	return targets
}

// judge decides a flow under a mode. If the destination has several targets, the strictest verdict holds.
func (s *settings) judge(mode policy.EgressMode, d destination) egress.Verdict {
	var verdict egress.Verdict
	for _, target := range d.targets() {
		next := s.Connect(mode, target)
		if !next.Allowed {
			return next
		}
		if !verdict.ByName() {
			verdict = next
		}
	}

	protocol := packet.ProtocolName(d.Protocol)
	switch {
	case protocol == "tcp":
		return verdict
	case d.synthetic:
		return egress.Verdict{Reason: "network.proxy carries only TCP, and network.no_proxy does not cover the name"}
	case !verdict.ByName():
		return verdict
	case protocol == "udp" && inspect.IsWebPort(d.Address.Port()):
		return egress.Verdict{Reason: "a name does not allow QUIC, and clients fall back to TCP"}
	case protocol != "udp" && protocol != "icmp":
		return egress.Verdict{Reason: "a name allows only TCP, UDP and ICMP"}
	default:
		return verdict
	}
}

// decide judges a flow under the enforced mode.
func (p *proxy) decide(s *settings, far remote) (destination, egress.Verdict) {
	d, verdict := p.decideByName(s, far)
	if verdict.Allowed && p.isUDPToTerminatedHost(s, d) {
		return d, egress.Verdict{Reason: "secrets and HTTP rules do not work over UDP, and QUIC's clients fall back to TCP"}
	}
	return d, verdict
}

// decideByName takes the latest of the names that have resolved to a flow's address that lets it pass, or else the latest.
func (p *proxy) decideByName(s *settings, far remote) (destination, egress.Verdict) {
	if name, actual, ok := p.resolver.nameBehind(far.Address.Addr()); ok {
		d := destination{remote: far, name: name, synthetic: true, actual: actual}
		return d, s.judge(s.Enforced, d)
	}

	latest := destination{remote: far}
	for i, name := range p.names.namesOf(far.Address.Addr()) {
		d := destination{remote: far, name: name}
		if verdict := s.judge(s.Enforced, d); verdict.Allowed {
			return d, verdict
		}
		if i == 0 {
			latest = d
		}
	}
	return latest, s.judge(s.Enforced, latest)
}

// handlePacket decides the first packet of a flow. The gateway's rules let no TCP packet through to here but a SYN.
func (p *proxy) handlePacket(data []byte) {
	first, ok := packet.Parse(data)
	if !ok {
		return
	}
	p.deciding.Lock()
	defer p.deciding.Unlock()

	isTCP := first.Protocol == unix.IPPROTO_TCP
	if isTCP && p.relay.handleRepeatedSYN(first) {
		return
	}

	s := p.current.Load()
	d, verdict := p.decide(s, remoteOf(first.Flow))
	p.reportFlow(s, d, verdict)

	inspected := s.inspects(d, verdict)
	switch {
	case !verdict.Allowed:
		first.Inject(p.injector, packet.Refuse)
	case isTCP && (inspected || d.synthetic || s.usesProxy(d) || s.screens(d)):
		p.relay.open(s, &connection{flow: first.Flow, syn: &first, destination: d, inspected: inspected})
	default:
		p.passed.Add(first.Flow, d.name)
		first.Inject(p.injector, packet.Pass)
	}
}

// handleEarlyClient decides a connection that the kernel has accepted before any verdict. That happens when the sandbox
// uses a port again whose last connection was reset, since conntrack then still has that one's DNAT.
func (p *proxy) handleEarlyClient(client *net.TCPConn, flow packet.Flow) {
	p.deciding.Lock()
	defer p.deciding.Unlock()

	s := p.current.Load()
	d, verdict := p.decide(s, remoteOf(flow))
	p.reportFlow(s, d, verdict)
	if !verdict.Allowed {
		reset(client)
		return
	}
	p.relay.open(s, &connection{flow: flow, client: client, destination: d, inspected: s.inspects(d, verdict)})
}

// inspects reports whether the names in an allowed connection are checked. Under network.learn they are if an allow-list
// would check them.
func (s *settings) inspects(d destination, enforced egress.Verdict) bool {
	if !s.Learn || d.name == "" || enforced.ByName() {
		return enforced.ByName()
	}
	watched := s.judge(s.Watched, d)
	return !watched.Allowed || watched.ByName()
}

// usesProxy reports whether a TCP connection goes through network.proxy.
func (s *settings) usesProxy(d destination) bool {
	if !s.HasProxy() {
		return false
	}
	for _, target := range d.targets() {
		if !s.Bypasses(target) {
			return true
		}
	}
	return false
}

// review reports which of the flows that the kernel forwards are still allowed. A flow ends with the name that it was
// opened by, even if another name has the same address.
func (p *proxy) review(flows []packet.Flow) []bool {
	p.deciding.Lock()
	defer p.deciding.Unlock()

	s := p.current.Load()
	allowed := make([]bool, len(flows))
	for i, flow := range flows {
		d := destination{remote: remoteOf(flow)}
		var verdict egress.Verdict
		if d.name, _ = p.passed.Peek(flow); d.name != "" {
			verdict = s.judge(s.Enforced, d)
		} else {
			_, verdict = p.decide(s, d.remote)
		}
		// A flow that the kernel forwards to a terminated host is from before that host's rules.
		allowed[i] = verdict.Allowed && !p.isUDPToTerminatedHost(s, d) &&
			(d.Protocol != unix.IPPROTO_TCP || !p.isAddressOf(d, s.Terminates))
	}
	return allowed
}

// checkTimeout is short, because a change of the rules waits for a check that is under way.
const checkTimeout = nextServerDelay + 100*time.Millisecond

// check returns what would happen to a TCP connection. It records nothing.
func (p *proxy) check(target egress.Target) egress.Verdict {
	s := p.current.Load()
	far := remote{Protocol: unix.IPPROTO_TCP, Address: netip.AddrPortFrom(target.Address, target.Port)}
	if target.Name == "" {
		_, verdict := p.decide(s, far)
		return verdict
	}

	verdict := s.Connect(s.Enforced, target)
	if !s.Lookup(s.Enforced, target.Name).Allowed {
		return verdict
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	addresses := p.resolver.lookUp(ctx, target.Name)

	if s.HasProxy() && !s.Bypasses(target) {
		return s.judge(s.Enforced, destination{remote: far, name: target.Name, synthetic: true, actual: addresses})
	}
	if len(addresses) == 0 {
		verdict.Reason += "; the name did not resolve in time, so its address was not checked"
	}
	// A client tries each address in turn.
	for _, target.Address = range addresses {
		verdict = s.Connect(s.Enforced, target)
		if verdict.Allowed {
			break
		}
	}
	return verdict
}
