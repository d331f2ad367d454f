package proxy

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// maxClaims bounds the servers that one connection is remembered to have asked for. A connection that has asked for
// more is ended by the next change of the rules, since it cannot be judged.
const maxClaims = 64

// destinationOf returns where a claim leads. It returns false if the claim can never be allowed.
func (c *connection) destinationOf(claim inspect.Claim) (destination, bool) {
	d := c.destination
	d.name = claim.Host
	if !claim.Proxied {
		return d, policy.IsHostName(claim.Host)
	}

	// The workload's own proxy resolves the name, so where that leads is not known.
	address, err := netip.ParseAddr(claim.Host)
	d = destination{remote: remote{Protocol: unix.IPPROTO_TCP, Address: netip.AddrPortFrom(address.Unmap(), claim.Port)}}
	if err == nil {
		return d, address.Zone() == ""
	}
	d.name = claim.Host
	d.synthetic = true
	return d, policy.IsHostName(claim.Host)
}

// judgeClaim decides a claim. The caller must hold relay.mu.
func (c *connection) judgeClaim(s *settings, claim inspect.Claim) (destination, egress.Verdict) {
	d, valid := c.destinationOf(claim)
	if !valid {
		return d, egress.Verdict{Reason: "it is not a host name"}
	}
	verdict := s.judge(s.Enforced, d)
	if verdict.Allowed && !s.AuditHTTP && c.evadesRules(s, claim) {
		return d, egress.Verdict{Reason: reasonEvadesRules}
	}
	return d, verdict
}

// allows decides a server that the client asks for, and remembers it for when the rules change.
func (c *connection) allows(claim inspect.Claim) bool {
	if !c.inspected {
		return !c.guarded || c.allowsGuarded(claim)
	}
	r := c.relay
	r.mu.Lock()
	// The settings are read under the lock, so that an update either comes first or sees this claim.
	s := r.current.Load()
	d, verdict := c.judgeClaim(s, claim)
	evades := c.evadesRules(s, claim)
	isNew := !slices.Contains(c.claims, claim)
	if verdict.Allowed && isNew && len(c.claims) <= maxClaims {
		c.claims = append(c.claims, claim)
	}
	r.mu.Unlock()

	if _, valid := c.destinationOf(claim); !valid && c.onlyLearns(s) {
		return c.tolerates(&inspect.Refusal{Reason: "the host that it asks for is not a name"})
	}
	if verdict.Allowed && isNew {
		r.reportFlow(s, d, verdict)
	}
	if verdict.Allowed && isNew && evades {
		c.reportWouldBlock(claim.Host, reasonEvadesRules)
	}
	return verdict.Allowed
}

// onlyLearns reports whether the connection is inspected for network.learn alone, and would pass unchecked without it.
func (c *connection) onlyLearns(s *settings) bool {
	return s.Learn && !s.judge(s.Enforced, c.destination).ByName()
}

// tolerates lets a stream that names no server pass under network.learn, and records that no name would allow it.
// A guarded connection needs no name.
func (c *connection) tolerates(refusal *inspect.Refusal) bool {
	if c.guarded {
		return true
	}
	if !c.onlyLearns(c.relay.current.Load()) {
		return false
	}
	attempt := attemptAt(c.destination)
	attempt.Action = network.WouldBlock
	attempt.Detail = refusal.Reason
	c.relay.reporter.report(attempt)
	return true
}

// isAllowedLocked reports whether the connection may stay open under new settings.
func (c *connection) isAllowedLocked(s *settings) bool {
	if len(c.claims) > maxClaims || c.nowNeedsInterception(s) {
		return false
	}
	// Until the client names its server, the connection is taken to be for the name that it was opened by.
	namesItsServer := false
	for _, claim := range c.claims {
		if _, verdict := c.judgeClaim(s, claim); !verdict.Allowed {
			return false
		}
		namesItsServer = namesItsServer || !claim.Proxied
	}
	if s.judge(s.Enforced, c.destination).Allowed {
		return true
	}
	if !namesItsServer || c.destination.synthetic {
		return false
	}
	// Its address must still be one that an allowed name has resolved to.
	_, verdict := c.relay.decide(s, c.destination.remote)
	return verdict.Allowed
}

// reportRefusal never suggests the connection's address, since an entry for that would turn the check of names off.
func (c *connection) reportRefusal(refusal *inspect.Refusal) {
	attempt := attemptAt(c.destination)
	attempt.Action = network.Blocked
	attempt.Detail = refusal.Reason

	if refusal.Claim != nil {
		c.relay.mu.Lock()
		_, verdict := c.judgeClaim(c.relay.current.Load(), *refusal.Claim)
		c.relay.mu.Unlock()
		attempt.Name = refusal.Claim.Host
		attempt.Port = refusal.Claim.Port
		attempt.Allow = verdict.Allow
		attempt.AllowPrivate = verdict.AllowPrivate
		if verdict.Denied() || verdict.Reason == reasonEvadesRules {
			attempt.Detail += ": " + verdict.Reason
		}
	}
	c.relay.reporter.report(attempt)
}
