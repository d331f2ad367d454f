// Package egress decides whether a sandbox may look up a name or connect to a destination, and by which entry.
//
// It makes no system calls. The gateway builds its nftables rules from it, the proxy asks it about each connection,
// and `bulkhead network check` prints its verdicts, so the three agree.
package egress

import (
	"fmt"
	"slices"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// MaxChanges bounds the changes that one sandbox holds.
const MaxChanges = 4096

// Rules are a sandbox's egress rules, as plain data. Treat them as read-only: the methods return changed copies.
type Rules struct {
	// Enforced is the mode that blocks connections. Network.Watched can be stricter.
	Enforced policy.EgressMode
	policy.Network
	// Changes has what `bulkhead network allow` and `revoke` did, oldest first.
	Changes []Change `json:",omitempty"`
	// ProxyAuth is the USER:PASSWORD in Network.ProxyAuthFile. It must never be logged or shown.
	ProxyAuth string `json:",omitempty"`
	// Keys is nil if the sandbox started with no secrets and no HTTP rules. It must never be logged, stored or shown.
	Keys *secret.Keys `json:",omitempty"`
}

// Change is a grant or a revocation on a running sandbox.
//
// A grant counts as an entry of network.allow. A revocation counts as one of network.deny, except that a later grant
// lifts it for what that grant covers. A grant of a name lifts only the revocation of a name, and likewise for addresses.
type Change struct {
	Destination policy.Destination
	Revoked     bool `json:",omitempty"`
	// Private makes a grant count as an entry of network.allow_private.
	Private bool `json:",omitempty"`
	// Expires is when a grant ends. It is zero if it lasts as long as the sandbox.
	Expires time.Time `json:",omitzero"`
}

// With returns the rules with one more change. It drops the earlier changes that the new one makes pointless.
func (r Rules) With(change Change) (Rules, error) {
	r.Changes = slices.DeleteFunc(slices.Clone(r.Changes), change.replaces)
	if len(r.Changes) >= MaxChanges {
		return r, fmt.Errorf("the sandbox already has %d changes, which is the limit; "+
			"put the entries in its profile, and run bulkhead policy reload", MaxChanges)
	}
	r.Changes = append(r.Changes, change)
	return r, nil
}

func (c Change) replaces(earlier Change) bool {
	switch {
	case c.Revoked:
		return Contains(c.Destination, earlier.Destination)
	case c.Destination != earlier.Destination:
		return false
	default:
		// A revocation holds again once a timed grant has ended.
		return !earlier.Revoked || c.Expires.IsZero()
	}
}

// At returns the rules without the grants that have ended by now.
func (r Rules) At(now time.Time) Rules {
	r.Changes = slices.DeleteFunc(slices.Clone(r.Changes), func(c Change) bool {
		return !c.Expires.IsZero() && !now.Before(c.Expires)
	})
	return r
}

// NextExpiry returns when the first timed grant ends, or the zero time if there is none.
func (r Rules) NextExpiry() time.Time {
	var next time.Time
	for _, c := range r.Changes {
		if !c.Expires.IsZero() && (next.IsZero() || c.Expires.Before(next)) {
			next = c.Expires
		}
	}
	return next
}

// The values of Entry.Source. That of a preset is "preset " and its name.
const (
	SourceAllow        = "network.allow"
	SourceAllowPrivate = "network.allow_private"
	SourceDeny         = "network.deny"
	SourceGrant        = "bulkhead network allow"
	SourceRevocation   = "bulkhead network revoke"
)

// Entry is a destination in the rules, and the setting or command that put it there.
type Entry struct {
	policy.Destination
	Source string
	// Private is whether the entry reaches private addresses as network.allow_private does.
	Private bool
}

// Allowing returns every entry that allows something, in the order in which they are tried.
func (r Rules) Allowing() []Entry {
	entries := appendEntries(nil, r.Allow, SourceAllow, false)
	for _, preset := range r.Presets {
		entries = appendEntries(entries, preset.Entries, "preset "+preset.Name, false)
	}
	entries = appendEntries(entries, r.AllowPrivate, SourceAllowPrivate, true)
	for _, c := range r.Changes {
		if !c.Revoked {
			entries = append(entries, Entry{Destination: c.Destination, Source: SourceGrant, Private: c.Private})
		}
	}
	return entries
}

// Denying returns the entries of network.deny and the revocations. A later grant may have lifted part of a revocation.
func (r Rules) Denying() []Entry {
	entries := appendEntries(nil, r.Deny, SourceDeny, false)
	for _, c := range r.Changes {
		if c.Revoked {
			entries = append(entries, Entry{Destination: c.Destination, Source: SourceRevocation})
		}
	}
	return entries
}

func appendEntries(entries []Entry, destinations []policy.Destination, source string, private bool) []Entry {
	for _, destination := range destinations {
		entries = append(entries, Entry{Destination: destination, Source: source, Private: private})
	}
	return entries
}
