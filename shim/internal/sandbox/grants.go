package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

// This file implements `bulkhead network allow` and `revoke`.

func (s *Sandbox) allow(ctx context.Context, grant control.Grant) (control.Outcome, error) {
	s.egress.changeMu.Lock()
	defer s.egress.changeMu.Unlock()

	if grant.For < 0 {
		return control.Outcome{}, errors.New("a grant cannot last for a negative time")
	}
	change := egress.Change{Destination: grant.Destination, Private: grant.Private}
	text := control.FormatDestination(grant.Destination)
	detail := "allowed " + text
	if grant.For > 0 {
		change.Expires = time.Now().Add(grant.For).UTC()
		detail += " for " + grant.For.String()
	}

	before, after, err := s.rulesWith(ctx, change)
	if err != nil {
		return control.Outcome{}, err
	}
	for _, denied := range before.Deny {
		if egress.Contains(denied, grant.Destination) {
			return control.Outcome{}, control.Refusal(fmt.Sprintf("network.deny has %s, which wins over a grant of %s; "+
				"remove that entry from profile %s, and run bulkhead policy reload",
				control.FormatDestination(denied), text, s.root.plan.Profile))
		}
	}

	if err := s.auditChange(changeRecord("allow", change, detail)); err != nil {
		return control.Outcome{}, err
	}
	ended, err := s.applyRules(ctx, after)
	return control.Outcome{Changed: true, Ended: ended, Expires: change.Expires, Notes: grantNotes(before, change)}, err
}

func (s *Sandbox) revoke(ctx context.Context, destination policy.Destination) (control.Outcome, error) {
	s.egress.changeMu.Lock()
	defer s.egress.changeMu.Unlock()

	change := egress.Change{Destination: destination, Revoked: true}
	before, after, err := s.rulesWith(ctx, change)
	if err != nil {
		return control.Outcome{}, err
	}

	// A full disk must not keep a destination open. The record then goes to containerd's log.
	s.root.appendAudit(ctx, changeRecord("revoke", change, "revoked "+control.FormatDestination(destination)))
	ended, err := s.applyRules(ctx, after)
	return control.Outcome{Changed: true, Ended: ended, Notes: revocationNotes(before, after, destination)}, err
}

// rulesWith returns the rules before and after a change, which it does not make. The caller must hold changeMu.
func (s *Sandbox) rulesWith(ctx context.Context, change egress.Change) (before, after egress.Rules, err error) {
	if parsed, err := policy.ParseDestination(change.Destination.String()); err != nil || parsed != change.Destination {
		return before, after, errors.New("the request has no valid destination")
	}
	before, err = s.beginChange(ctx)
	if err != nil {
		return before, after, err
	}

	switch before.Enforced {
	case policy.EgressOpen:
		return before, after, control.Refusal("its egress is open, so there are no rules to change; " +
			"give it a profile that enforces egress public or allowlist, and start the container again")
	case policy.EgressNone:
		return before, after, control.Refusal("its egress is none, and a sandbox with no network cannot be given one; " +
			"give it a profile with an entry in network.allow, and start the container again")
	}

	after, err = before.With(change)
	if err != nil {
		return before, after, control.Refusal(err.Error())
	}
	return before, after, nil
}

// grantNotes says where a grant does less than it may seem to.
func grantNotes(before egress.Rules, grant egress.Change) []string {
	var notes []string
	var denied []string
	for _, entry := range before.Deny {
		if overlap(entry, grant.Destination) {
			denied = append(denied, control.FormatDestination(entry))
		}
	}
	if len(denied) > 0 {
		notes = append(notes, "network.deny still blocks "+listSome(denied))
	}

	switch opensReserved := egress.AnyOverlaps(egress.NewScope(nil, nil).Reserved, grant.Destination.Prefix); {
	case grant.Destination.Name == "localhost" || grant.Destination.Prefix.Addr().IsLoopback():
		notes = append(notes, "a sandbox has a loopback interface of its own, so this does not reach the host's")
	case opensReserved && grant.Private:
		notes = append(notes, "--private never opens a reserved address, such as a metadata service's")
	case opensReserved:
		notes = append(notes, "this opens a reserved address, which may be a cloud's metadata service")
	}

	// A revocation holds again when the grant ends, so the grant is not pointless then.
	isRevoked := func(c egress.Change) bool { return c.Revoked && overlap(c.Destination, grant.Destination) }
	if grant.Expires.IsZero() || slices.ContainsFunc(before.Changes, isRevoked) {
		return notes
	}
	for _, entry := range before.Allowing() {
		isReplaced := entry.Source == egress.SourceGrant && entry.Destination == grant.Destination
		if !isReplaced && egress.Contains(entry.Destination, grant.Destination) && (entry.Private || !grant.Private) {
			return append(notes, "it stays allowed after the grant has ended, by "+describeEntry(entry))
		}
	}
	return notes
}

// revocationNotes says how a revoked destination may still be reached.
func revocationNotes(before, after egress.Rules, revoked policy.Destination) []string {
	var notes []string
	isName := revoked.Name != ""
	switch {
	case isName && after.Enforced == policy.EgressPublic:
		notes = append(notes, "this is only best effort, because every public address is reachable under egress public "+
			"and under learn; revoke its addresses too")
	case !isName && after.HasProxy():
		notes = append(notes, "network.proxy resolves names itself, so an allowed name may still lead there")
	}

	denying := after.Denying()
	var byAddress, otherPorts []string
	for _, entry := range after.Allowing() {
		isDenied := func(denial egress.Entry) bool { return egress.Contains(denial.Destination, entry.Destination) }
		switch {
		case isName && entry.Name == "" && portsOverlap(entry.Destination, revoked):
			if !slices.ContainsFunc(denying, isDenied) {
				byAddress = append(byAddress, describeEntry(entry))
			}
		case hostsOverlap(entry.Destination, revoked) && revoked.Port != 0 && entry.Port != revoked.Port:
			if !slices.ContainsFunc(denying, isDenied) {
				otherPorts = append(otherPorts, describeEntry(entry))
			}
		}
	}
	if len(byAddress) > 0 {
		notes = append(notes, "it is still reachable if its address is in "+listSome(byAddress)+"; revoke that address too")
	}
	if len(otherPorts) > 0 {
		notes = append(notes, "its other ports are still allowed by "+listSome(otherPorts)+"; leave out the port to revoke all")
	}

	// An address can be reached through any name.
	mayHaveAllowed := func(entry egress.Entry) bool { return overlap(entry.Destination, revoked) }
	if isName && before.Enforced == policy.EgressAllowlist && !slices.ContainsFunc(before.Allowing(), mayHaveAllowed) {
		notes = append(notes, "no entry allowed this name; check its spelling")
	}
	return notes
}

// overlap reports whether some connection is covered by both destinations.
func overlap(a, b policy.Destination) bool {
	return hostsOverlap(a, b) && portsOverlap(a, b)
}

func hostsOverlap(a, b policy.Destination) bool {
	a.Port = 0
	b.Port = 0
	return egress.Contains(a, b) || egress.Contains(b, a)
}

func portsOverlap(a, b policy.Destination) bool {
	return a.Port == 0 || b.Port == 0 || a.Port == b.Port
}

func describeEntry(entry egress.Entry) string {
	return control.FormatDestination(entry.Destination) + " (" + entry.Source + ")"
}

// listSome joins the first few items of a list.
func listSome(items []string) string {
	const maxListed = 5
	if len(items) <= maxListed {
		return strings.Join(items, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(items[:maxListed], ", "), len(items)-maxListed)
}
