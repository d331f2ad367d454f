package egress

import (
	"slices"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Terminates reports whether TLS to a server is terminated, because a secret or an HTTP rule names it.
func (r Rules) Terminates(server Target) bool {
	namesIt := func(secret policy.Secret) bool { return AnyCovers(secret.Hosts, server) }
	return r.HasHTTPRules(server) || slices.ContainsFunc(r.Secrets, namesIt)
}

// HasHTTPRules reports whether an HTTP rule names a server.
func (r Rules) HasHTTPRules(server Target) bool {
	return slices.ContainsFunc(r.HTTP, func(rule policy.HTTPRule) bool { return AnyCovers(rule.Hosts, server) })
}

// TerminatesOnPort reports whether TLS is terminated for any server on a port.
func (r Rules) TerminatesOnPort(port uint16) bool {
	onPort := func(hosts []policy.Destination) bool {
		return slices.ContainsFunc(hosts, func(host policy.Destination) bool { return coversPort(host, port) })
	}
	return slices.ContainsFunc(r.Secrets, func(secret policy.Secret) bool { return onPort(secret.Hosts) }) ||
		slices.ContainsFunc(r.HTTP, func(rule policy.HTTPRule) bool { return onPort(rule.Hosts) })
}
