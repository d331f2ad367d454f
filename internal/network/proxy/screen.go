package proxy

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// This file chooses the connections that are intercepted, and closes the other ways to a server that has HTTP rules.

const (
	reasonEvadesRules = "it has HTTP rules, which cannot be applied through another host's address or a workload's own proxy"
	reasonOtherName   = "its address is that of a host with HTTP rules, and the name that it asks for does not resolve to it"
	reasonNotHTTP     = "its address is that of a host with HTTP rules, and it is not TLS or HTTP"
)

// screens reports whether the start of a TCP connection is read before anything is forwarded. Where there are secrets, that
// includes plain HTTP, in which a placeholder can be seen.
func (s *settings) screens(d destination) bool {
	const httpPort = 80
	port := d.Address.Port()
	return s.TerminatesOnPort(port) || (len(s.Secrets) > 0 && port == httpPort)
}

// isAddressOf reports whether one of the names that lead to a destination meets a condition.
func (p *proxy) isAddressOf(d destination, condition func(egress.Target) bool) bool {
	names := []string{d.name}
	if !d.synthetic {
		names = p.names.namesOf(d.Address.Addr())
	}
	return slices.ContainsFunc(names, func(name string) bool {
		return condition(egress.Target{Name: name, Port: d.Address.Port()})
	})
}

// leadsTo reports whether a name has resolved to the connection's address.
func (c *connection) leadsTo(name string) bool {
	return c.relay.isAddressOf(c.destination, func(server egress.Target) bool { return server.Name == name })
}

func (p *proxy) isUDPToTerminatedHost(s *settings, d destination) bool {
	return d.Protocol == unix.IPPROTO_UDP && s.Intercepts() && p.isAddressOf(d, s.Terminates)
}

// lookUpRuledHosts learns the addresses of the hosts that have HTTP rules. It is needed where an address is allowed whatever its
// name, since the workload may know one without having asked for it.
func (p *proxy) lookUpRuledHosts(ctx context.Context, s *settings) {
	ctx, cancel := context.WithTimeout(ctx, localLookupTimeout)
	defer cancel()

	var lookups sync.WaitGroup
	defer lookups.Wait()
	for _, rule := range s.HTTP {
		for _, host := range rule.Hosts {
			if !strings.HasPrefix(host.Name, "*") && s.Lookup(s.Enforced, host.Name).Allowed {
				lookups.Go(func() { p.resolver.remember(host.Name, p.resolver.lookUp(ctx, host.Name)) })
			}
		}
	}
}

// screen reads the start of the client's stream, and then intercepts the connection, refuses it, or lets it pass.
func (c *connection) screen() {
	r := c.relay
	var opening inspect.Opening
	if c.clientSpeaksFirst() {
		var err error
		opening, err = inspect.ReadOpening(c.upload, r.isAddressOf(c.destination, r.current.Load().HasHTTPRules))
		if refusal, refused := errors.AsType[*inspect.Refusal](err); refused {
			c.refuse(refusal)
			return
		}
		// Any other error is the socket's, and the relay meets it again.
		c.upload.held = opening.Data
	}

	// The settings are read under the lock, so that an update either comes first or sees the outcome.
	r.mu.Lock()
	s := r.current.Load()
	c.serverName = opening.ServerName
	isRuled := r.isAddressOf(c.destination, s.HasHTTPRules)
	c.intercepted = (isRuled && opening.IsHTTP) ||
		(policy.IsHostName(c.serverName) && s.Terminates(egress.Target{Name: c.serverName, Port: c.destination.Address.Port()}))
	c.guarded = !c.inspected && !c.intercepted && !opening.IsTLS && len(s.HTTP) > 0
	c.screenedUnder = s
	r.mu.Unlock()

	if isRuled && !c.mayReachRuledAddress(s, opening) {
		return
	}
	if c.intercepted {
		c.intercept(opening)
	} else {
		c.passThrough()
	}
}

// mayReachRuledAddress ends the connection and returns false unless it is HTTP, or TLS for a name that leads to its address. A
// server answers a name that it does not know as it does its default one, so any other name would get round that one's rules.
func (c *connection) mayReachRuledAddress(s *settings, opening inspect.Opening) bool {
	if opening.IsHTTP || (opening.IsTLS && c.leadsTo(opening.ServerName)) {
		return true
	}
	if len(opening.Data) == 0 && unreadBytes(c.download.srcRaw) == 0 {
		c.abort() // One side has closed the connection without a word, as a health check does.
		return false
	}

	reason := reasonNotHTTP
	if opening.IsTLS {
		reason = reasonOtherName
	}
	if s.AuditHTTP {
		c.reportWouldBlock(opening.ServerName, reason)
		return true
	}
	c.refuse(opening.Refuse(reason, nil))
	return false
}

// clientSpeaksFirst waits until either side has sent something or has closed, and reads nothing.
func (c *connection) clientSpeaksFirst() bool {
	var waits sync.WaitGroup
	waits.Go(func() {
		c.download.awaitData()
		_ = c.client.SetReadDeadline(time.Now())
	})
	clientIsFirst := c.upload.awaitData()
	_ = c.server.SetReadDeadline(time.Now())
	waits.Wait()

	_ = c.client.SetReadDeadline(time.Time{})
	_ = c.server.SetReadDeadline(time.Time{})
	return clientIsFirst
}

// evadesRules reports whether a connection that is passed through asks for a server that has HTTP rules. The caller must hold
// relay.mu.
func (c *connection) evadesRules(s *settings, claim inspect.Claim) bool {
	if c.intercepted {
		return false
	}
	d, _ := c.destinationOf(claim)
	if claim.Proxied && d.name == "" {
		return c.relay.isAddressOf(d, s.HasHTTPRules)
	}
	return s.HasHTTPRules(egress.Target{Name: claim.Host, Port: claim.Port})
}

// allowsGuarded decides a claim on a guarded connection, which may ask for any host but one with HTTP rules.
func (c *connection) allowsGuarded(claim inspect.Claim) bool {
	c.relay.mu.Lock()
	s := c.relay.current.Load()
	evades := c.evadesRules(s, claim)
	c.relay.mu.Unlock()

	if evades && s.AuditHTTP {
		c.reportWouldBlock(claim.Host, reasonEvadesRules)
	}
	return !evades || s.AuditHTTP
}

// nowNeedsInterception reports whether new settings name the server of a connection that is passed through. Its client has to
// connect again. The caller must hold relay.mu.
func (c *connection) nowNeedsInterception(s *settings) bool {
	earlier := c.screenedUnder
	if c.intercepted || earlier == nil {
		return false
	}
	isNew := func(server egress.Target) bool {
		return (s.Terminates(server) && !earlier.Terminates(server)) ||
			(s.HasHTTPRules(server) && !s.AuditHTTP && (earlier.AuditHTTP || !earlier.HasHTTPRules(server)))
	}

	names := []string{c.serverName}
	for _, claim := range c.claims {
		if !claim.Proxied {
			names = append(names, claim.Host)
		}
	}
	for _, name := range names {
		if isNew(egress.Target{Name: name, Port: c.destination.Address.Port()}) {
			return true
		}
	}
	return !slices.ContainsFunc(names, c.leadsTo) && c.relay.isAddressOf(c.destination, isNew)
}

// reportWouldBlock records, in audit mode, a way round HTTP rules.
func (c *connection) reportWouldBlock(name, reason string) {
	attempt := attemptAt(c.destination)
	attempt.Name = name
	attempt.Action = network.WouldBlock
	attempt.Detail = reason
	c.relay.reporter.report(attempt)
}
