package proxy

import (
	"slices"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// attemptAt returns the record of a flow, without its outcome.
func attemptAt(d destination) network.Attempt {
	attempt := network.Attempt{Protocol: packet.ProtocolName(d.Protocol), Name: d.name, Port: d.Address.Port()}
	if !d.synthetic {
		attempt.Address = d.Address.Addr()
	}
	return attempt
}

// reportFlow records a flow that is blocked. In audit mode and under network.learn it records every flow.
func (p *proxy) reportFlow(s *settings, d destination, enforced egress.Verdict) {
	switch {
	case s.Watched != s.Enforced:
		p.reporter.report(s.describeWatched(d, enforced))
	case !enforced.Allowed:
		attempt := describeBlocked(attemptAt(d), enforced)
		if s.IsReserved(attempt.Address) {
			attempt.Detail = enforced.Reason
		}
		p.reporter.report(attempt)
	}
}

// describeBlocked completes the record of a blocked attempt with the entry that it needs, or else with the reason.
func describeBlocked(attempt network.Attempt, verdict egress.Verdict) network.Attempt {
	attempt.Action = network.Blocked
	hasFix := len(verdict.Allow) > 0 || len(verdict.AllowPrivate) > 0
	switch {
	case !hasFix:
		attempt.Detail = verdict.Reason
	case attempt.Port == 0 && attempt.Protocol != "dns":
		attempt.Detail = "only an entry without a port allows this protocol, and that opens every port"
	default:
		attempt.Allow = verdict.Allow
		attempt.AllowPrivate = verdict.AllowPrivate
	}
	return attempt
}

// describeWatched returns the record of a flow under the watched mode, with the entries that it uses or would need.
func (s *settings) describeWatched(d destination, enforced egress.Verdict) network.Attempt {
	mode := min(s.Watched, policy.EgressAllowlist)
	watched := s.judge(mode, d)
	attempt := withEntries(attemptAt(d), watched)
	target := d.targets()[0]

	// An allowed address is of no use unless the name that leads to it resolves.
	passes := watched.Allowed && s.Watched != policy.EgressNone
	if watched.Allowed && !watched.ByName() && mode == policy.EgressAllowlist && d.name != "" {
		lookup := s.Lookup(mode, d.name)
		passes = passes && lookup.Allowed
		if lookup.Allowed {
			attempt = withEntries(attempt, lookup)
		} else {
			attempt.Allow = append(attempt.Allow, target.NameEntry())
		}
	}

	// Programs read audit mode's list from network.allow alone, where a private name needs its address beside it.
	if !s.Learn && !watched.Allowed && !watched.Denied() && target.Address.IsValid() && !s.IsPublic(target.Address) {
		attempt.AllowPrivate = nil
		attempt.Allow = []string{target.AddressEntry()}
		if d.name != "" && mode == policy.EgressAllowlist {
			attempt.Allow = slices.Insert(attempt.Allow, 0, target.NameEntry())
		}
	}

	switch {
	case !enforced.Allowed:
		attempt.Action = network.Blocked
	case passes:
		attempt.Action = network.Allowed
	default:
		attempt.Action = network.WouldBlock
	}
	if !watched.Allowed && attempt.Allow == nil && attempt.AllowPrivate == nil {
		attempt.Detail = watched.Reason
	}
	return attempt
}

// withEntries adds the entry that allowed a target, or the one that it needs.
func withEntries(attempt network.Attempt, verdict egress.Verdict) network.Attempt {
	attempt.Allow = append(attempt.Allow, verdict.Allow...)
	attempt.AllowPrivate = append(attempt.AllowPrivate, verdict.AllowPrivate...)
	switch {
	case !verdict.Allowed || verdict.Entry.Source == "":
	case verdict.Entry.Private:
		attempt.AllowPrivate = append(attempt.AllowPrivate, verdict.Entry.String())
	default:
		attempt.Allow = append(attempt.Allow, verdict.Entry.String())
	}
	return attempt
}

// reportFailure records a connection that the rules allow, and that could not be made for a reason of bulkhead's.
func (p *proxy) reportFailure(d destination, reason string) {
	attempt := attemptAt(d)
	attempt.Action = network.Failed
	attempt.Detail = reason
	p.reporter.report(attempt)
}
