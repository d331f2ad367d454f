package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy/internal/deepcopy"
)

// Reloaded is what a policy would give a sandbox that is already running.
type Reloaded struct {
	Egress  EgressMode
	Network Network
	// Skipped has a sentence for each difference in the policy that a reload cannot apply.
	Skipped []string
}

// Reload returns the egress mode and network settings that this policy has for the sandbox that plan admitted. The
// sandbox keeps its profile, its traits and what its annotations asked for. Reload fails if the profile is gone.
//
// The mode can be looser than the one in force, and can turn on learning. The caller must refuse to apply either.
func (p *Policy) Reload(plan *Plan) (Reloaded, error) {
	prof := p.profiles[foldKey(plan.Profile)]
	if prof == nil {
		return Reloaded{}, errors.New(safeLine("the policy no longer has profile %s; "+
			"put it back, or start the container again", plan.Profile))
	}
	request := plan.Request.request()
	result := Reloaded{Skipped: p.notReloadable(prof, plan, request)}
	if plan.Capabilities.isEngine() && plan.Egress == EgressNone {
		result.Egress = EgressNone
		result.Network = noNetwork(deepcopy.Of(prof.Secrets))
		return result, nil
	}

	floor := floorsOf(slices.Concat(prof.Traits, plan.Traits)).egress
	result.Egress, result.Network = prof.network(floor, requestedEgress(request.Spec.Annotations))
	result.Network.ResolvConf = plan.Network.ResolvConf
	// A sandbox that started in enforce mode cannot be moved to audit mode.
	result.Network.AuditHTTP = result.Network.AuditHTTP && plan.Settings.AuditOnly
	// A sandbox that has a network keeps it when its list becomes empty, so that entries can be added again.
	if plan.Egress == EgressNone {
		result.Egress = prof.noneIfEmpty(result.Egress)
		result.Network.Watched = max(result.Network.Watched, result.Egress)
	}
	return result, nil
}

// Protects reports whether a host file is out of the reach of every container that the plan's policy admits, unless that
// waives mount.protected. Only such a file can be given to a running sandbox by a reload. It uses host's Locate and Links.
func (p *Plan) Protects(host *Host, file string) bool {
	host = host.withDefaults(nil)
	// A runtime's state is left out, since it has the clients' volumes.
	closed := slices.DeleteFunc(slices.Clone(builtinGuards), func(g guard) bool {
		return g.what != bulkheadsOwn && g.what != systemDir
	})
	located := append(locateGuards(host, append(closed, namedGuards(p.Protected)...)), linkGuards(host, p.Protected)...)

	isGuarded := func(l Location) bool {
		return slices.ContainsFunc(located, func(g locatedGuard) bool {
			return (l.in(g.at) || within(l.Origin, g.at.Path)) && !g.opens(l.Path) && !g.opens(l.Origin)
		})
	}
	// A link can be replaced only through a mount of its directory.
	isFixed := func(link Location) bool {
		isBeside := func(g locatedGuard) bool { return within(g.at.Path, path.Dir(link.Path)) }
		return isGuarded(link) || slices.ContainsFunc(located, isBeside)
	}
	target := host.Locate(file)
	isCommonMount := slices.ContainsFunc(safeReadOnlyMounts, func(safe string) bool { return target.in(host.Locate(safe)) })
	return isGuarded(target) && !isCommonMount && every(host.Links(file), isFixed)
}

// notReloadable describes what else would be different if the request were admitted now.
func (p *Policy) notReloadable(prof *profile, plan *Plan, request *Request) []string {
	var skipped []string
	if keys := changedKeys(&plan.Settings, &prof.ProfileSettings); len(keys) > 0 {
		skipped = append(skipped, safeLine("profile %s has changed in %s, which only a new container gets",
			prof.Name, strings.Join(keys, ", ")))
	}
	if name := plan.Backend.Name; p.backends[name].Platform != plan.Backend.Platform {
		skipped = append(skipped, safeLine("backends.%s.platform has changed, which only a new container gets", name))
	}
	if chosen, _ := p.profileFor(request); chosen != prof {
		skipped = append(skipped, safeLine("the policy would now choose profile %s, but a running sandbox keeps %s",
			chosen.Name, prof.Name))
	}
	return skipped
}

// changedKeys names the keys of a profile, other than network, secrets and http, in which a and b differ.
func changedKeys(a, b *ProfileSettings) []string {
	var keys []string
	for _, key := range []struct {
		name  string
		equal bool
	}{
		{"backends", slices.Equal(a.Backends, b.Backends)},
		{"traits", sameSet(a.Traits, b.Traits)},
		{"rootfs", a.Ephemeral == b.Ephemeral && a.SharedRootfs == b.SharedRootfs},
		{"checkpoints", a.Checkpoints == b.Checkpoints},
		{"setuid", a.Setuid == b.Setuid},
		{"gpu", a.GPU == b.GPU},
		{"limits", a.Limits == b.Limits},
		{"monitor", sameMonitor(a.Monitor, b.Monitor)},
		{"mode", a.AuditOnly == b.AuditOnly},
		{"waive", sameSet(a.Waive, b.Waive)},
		{"mounts", sameSet(a.Mounts, b.Mounts) && (a.Mounts == nil) == (b.Mounts == nil) && sameSet(a.ReadOnly, b.ReadOnly)},
		{"mounts.exclusive", a.Exclusive == b.Exclusive},
		{"capabilities", sameSet(a.Capabilities, b.Capabilities)},
		{"hooks", sameSet(a.Hooks, b.Hooks)},
		{"loggers", sameSet(a.Loggers, b.Loggers)},
		{"annotations", sameSet(a.Annotations, b.Annotations)},
	} {
		if !key.equal {
			keys = append(keys, key.name)
		}
	}
	return keys
}

// ProfileDigest returns the SHA-256, in hex, of a profile's settings, its backends' platforms, and all that decides who
// gets it: the rules and the default profile. Comments, layout and the settings of other profiles do not count. It returns ""
// if the policy has no such profile.
func (p *Policy) ProfileDigest(profile string) string {
	prof := p.profiles[foldKey(profile)]
	if prof == nil {
		return ""
	}

	hash := sha256.New()
	// Encode fails only for a NaN or an infinity, which parseCPUs and the monitor's parser refuse.
	_ = json.NewEncoder(hash).Encode(prof.ProfileSettings) //nolint:errchkjson // See above.
	fmt.Fprintf(hash, "default %q\n", p.defaultProfile.Name)
	for _, name := range prof.Backends {
		if platform := p.backends[name].Platform; platform != "" {
			fmt.Fprintf(hash, "platform %q %q\n", name, platform)
		}
	}
	for _, r := range p.rules {
		fmt.Fprintf(hash, "rule %q\n", r.profile.Name)
		for _, c := range r.conditions {
			fmt.Fprintf(hash, "match %q %q %q\n", c.field, c.key, c.globs)
		}
	}
	return hex.EncodeToString(hash.Sum(nil))
}
