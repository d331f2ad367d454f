package policy

import "slices"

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
		fix := "set network.egress to allowlist"
		if p.noneIfEmpty(EgressAllowlist) == EgressNone {
			fix = "remove it, or " + fix + " and add an entry to network.allow"
		}
		warn("network.%s has no effect in profile %s, where egress is %s; %s", key, p.Name, p.declaredEgress(), fix)
	}
	if p.CAFile != "" && len(p.Secrets) == 0 && len(p.HTTP) == 0 {
		warn("network.ca_file has no effect in profile %s, which has no secrets or http rules; remove it", p.Name)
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
	for wildcard := range wildcardsAbove(d.Name) {
		if has(Destination{Name: wildcard}) {
			return true
		}
	}
	return has(Destination{Name: d.Name})
}

// allowing returns the entries of allow, allow_private and the presets.
func (p *profile) allowing() []Destination {
	entries := slices.Concat(p.Allow, p.AllowPrivate)
	for _, preset := range presetsNamed(p.Presets) {
		entries = append(entries, preset.Entries...)
	}
	return entries
}

// reach tells which names a profile's workloads can connect to.
type reach struct {
	denied destinationSet
	// listed is of no account if the egress mode allows every public name.
	listed    nameIndex
	allowsAll bool
}

func (p *profile) newReach() reach {
	denied := newDestinationSet(p.Deny)
	return reach{
		denied:    denied,
		listed:    newNameIndex(slices.DeleteFunc(p.allowing(), denied.covers)),
		allowsAll: p.declaredEgress() < EgressAllowlist,
	}
}

// includes reports whether at least one name and port that the host covers can be reached.
func (r reach) includes(host Destination) bool {
	return !r.denied.covers(host) && (r.allowsAll || r.listed.overlaps(host))
}

// warnOfUnreachable reports those of the hosts of a secret or an http table that cannot be reached.
func (r reach) warnOfUnreachable(warn warnFunc, line int, subject string, hosts []Destination) {
	if denied := entriesWhere(r.denied.covers, hosts); denied != "" {
		warn(line, "network.deny blocks %s, which is among the hosts of %s; remove it from hosts, or narrow network.deny",
			denied, subject)
	}
	isUnlisted := func(host Destination) bool { return !r.denied.covers(host) && !r.includes(host) }
	if unlisted := entriesWhere(isUnlisted, hosts); unlisted != "" {
		warn(line, "egress does not allow %s, and naming it for %s does not change that; "+
			"add it to network.allow, or remove it from hosts", unlisted, subject)
	}
}
