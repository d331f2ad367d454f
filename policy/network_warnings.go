package policy

import (
	"slices"
	"strings"
)

// networkWarnings returns what is valid in the profile's table "network" but probably not meant, or not meant to stay.
func (p *profile) networkWarnings() []string {
	var found []string
	warn := func(format string, args ...any) { found = append(found, safeLine(format, args...)) }

	if p.Learn {
		warn("network.learn is on in profile %s, so its workloads can reach any public address; "+
			"turn it off once bulkhead audit --allow-list has given you the list", p.Name)
	} else if p.AuditOnly && floorsOf(p.Traits).egress >= EgressAllowlist {
		warn("audit mode cannot find the allow-list of profile %s, because its traits still block what is not listed; "+
			"set network.learn = true for one run", p.Name)
	}
	for _, key := range p.ignoredNetworkKeys() {
		warn("network.%s has no effect in profile %s, where egress is %s; set network.egress to allowlist",
			key, p.Name, p.declaredEgress())
	}

	denied := newDestinationSet(p.Deny)
	if entries := entriesWhere(denied.covers, p.Allow, p.AllowPrivate); entries != "" {
		warn("network.deny covers all of %s, so allowing that has no effect in profile %s; "+
			"remove it, or narrow network.deny", entries, p.Name)
	}
	if entries := entriesWhere(isLocalOnly, p.AllowPrivate); entries != "" {
		warn("network.allow_private never reaches a loopback or link-local address, so %s has no effect in profile %s; "+
			"remove it", entries, p.Name)
	}
	return found
}

// ignoredNetworkKeys returns the keys that are set, and that the profile's mode makes no use of.
func (p *profile) ignoredNetworkKeys() []string {
	mode := p.declaredEgress()
	listsIgnored := mode == EgressOpen || mode == EgressNone
	noNetwork := mode == EgressNone && !p.AuditOnly

	var keys []string
	for _, key := range []struct {
		name    string
		ignored bool
	}{
		{"allow", listsIgnored && len(p.Allow) > 0},
		{"presets", listsIgnored && len(p.Presets) > 0},
		{"allow_private", listsIgnored && len(p.AllowPrivate) > 0},
		{"deny", noNetwork && len(p.Deny) > 0},
		{"proxy", noNetwork && p.Proxy != Destination{}},
	} {
		if key.ignored {
			keys = append(keys, key.name)
		}
	}
	return keys
}

// entriesWhere names the first few entries of the lists for which f is true.
func entriesWhere(f func(Destination) bool, lists ...[]Destination) string {
	entries := slices.DeleteFunc(slices.Concat(lists...), func(d Destination) bool { return !f(d) })
	return shortList(mapStrings(entries, Destination.String))
}

func isLocalOnly(d Destination) bool {
	return d.Prefix.Addr().IsLoopback() || d.Prefix.Addr().IsLinkLocalUnicast()
}

// destinationSet is indexed, because comparing every pair of two long lists would take minutes.
type destinationSet map[Destination]bool

func newDestinationSet(entries []Destination) destinationSet {
	set := make(destinationSet, len(entries))
	for _, entry := range entries {
		set[entry] = true
	}
	return set
}

// covers reports whether one entry of the set covers all that d does. It looks up each wider form of d.
func (s destinationSet) covers(d Destination) bool {
	has := func(wider Destination) bool {
		onEveryPort := s[wider]
		wider.Port = d.Port
		return onEveryPort || s[wider]
	}

	if d.Name == "" {
		for bits := range d.Prefix.Bits() + 1 {
			prefix, _ := d.Prefix.Addr().Prefix(bits) // The length is within the address's.
			if has(Destination{Prefix: prefix}) {
				return true
			}
		}
		return false
	}
	for _, parent, more := strings.Cut(d.Name, "."); more; _, parent, more = strings.Cut(parent, ".") {
		if has(Destination{Name: "*." + parent}) {
			return true
		}
	}
	return has(Destination{Name: d.Name})
}
