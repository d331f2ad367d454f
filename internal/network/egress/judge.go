package egress

import (
	"slices"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Verdict is the answer to a question about a target.
type Verdict struct {
	Allowed bool `json:",omitempty"`
	// Entry is the entry that decided. It is the zero value if the mode did, or if no entry covers the target.
	Entry Entry `json:",omitzero"`
	// Reason is a clause that explains the verdict, such as "network.allow has pypi.org:443".
	Reason string
	// Allow and AllowPrivate have the entry that would let a blocked target pass. Both are empty if there is none, as for a
	// target that is denied.
	Allow, AllowPrivate []string `json:",omitempty"`
}

// ByName reports whether only an entry for a name allows the target. The name that the connection itself asks for must
// then be checked, because many names can share an address.
func (v Verdict) ByName() bool { return v.Allowed && v.Entry.Name != "" }

// Denied reports whether network.deny or a revocation blocks the target.
func (v Verdict) Denied() bool { return !v.Allowed && v.Entry.Source != "" }

// Judge applies one set of rules. It does not change once it is built, and is safe for concurrent use.
type Judge struct {
	Rules
	Scope
	// addresses and names are the entries of Rules.Allowing, by kind.
	addresses, names []Entry
}

// NewJudge returns the Judge for a sandbox's rules. It ignores Change.Expires, so call Rules.At first.
func NewJudge(rules Rules, scope Scope) *Judge {
	j := &Judge{Rules: rules, Scope: scope}
	for _, entry := range rules.Allowing() {
		if entry.Name == "" {
			j.addresses = append(j.addresses, entry)
		} else {
			j.names = append(j.names, entry)
		}
	}
	return j
}

// NewOfflineJudge returns a Judge that knows nothing of this host's addresses, for use outside a gateway.
func NewOfflineJudge(rules Rules) *Judge {
	return NewJudge(rules, NewScope(nil, nil))
}

// Connect decides a connection under a mode. A name whose address is not known is taken to resolve to a public one.
func (j *Judge) Connect(mode policy.EgressMode, t Target) Verdict {
	if mode == policy.EgressNone {
		return Verdict{Reason: "egress is none"}
	}
	if entry, denied := j.findDenial(t); denied {
		return verdictBy(entry, false)
	}
	if entry, ok := j.findAddressEntry(t); ok {
		return verdictBy(entry, true)
	}

	isPublic := !t.Address.IsValid() || j.IsPublic(t.Address)
	if mode == policy.EgressOpen || (mode == policy.EgressPublic && isPublic) {
		return Verdict{Allowed: true, Reason: "egress is " + mode.String()}
	}
	if j.IsReserved(t.Address) {
		return j.refuseReserved(t)
	}
	if entry, ok := j.findNameEntry(t, isPublic); ok {
		return verdictBy(entry, true)
	}

	switch {
	case !policy.IsHostName(t.Name):
		return Verdict{Reason: "no entry covers it", Allow: []string{t.AddressEntry()}}
	case isPublic:
		return Verdict{Reason: "no entry covers it", Allow: []string{t.NameEntry()}}
	default:
		return Verdict{Reason: "its address is private", AllowPrivate: []string{t.NameEntry()}}
	}
}

// refuseReserved suggests no metadata service, which cloud SDKs try unasked. It suggests the host only if the workload asked
// for its address, because whoever runs a name's DNS chooses where the name leads.
func (j *Judge) refuseReserved(t Target) Verdict {
	if AnyContains(reservedEverywhere, behindNAT64(t.Address)) {
		return Verdict{Reason: "its address is a metadata service's, link-local or reserved"}
	}
	verdict := Verdict{Reason: "its address is the host's own"}
	if t.Name == "" {
		verdict.Allow = []string{t.AddressEntry()}
	}
	return verdict
}

// Lookup decides a DNS query under a mode. A name resolves if it is allowed on any port.
func (j *Judge) Lookup(mode policy.EgressMode, name string) Verdict {
	if mode != policy.EgressAllowlist {
		return j.Connect(mode, Target{Name: name})
	}
	if !policy.IsHostName(name) {
		return Verdict{Reason: "it is not a host name"}
	}

	// A query does not say which port the workload is after, so the suggestion has the likeliest one.
	const httpsPort = 443
	ports := []uint16{httpsPort}
	for _, entry := range j.names {
		if coversName(entry.Destination, name) {
			ports = append(ports, entry.Port)
		}
	}

	var blocked Verdict
	for i, port := range ports {
		verdict := j.Connect(mode, Target{Name: name, Port: port})
		if verdict.Allowed {
			return verdict
		}
		if i == 0 || verdict.Denied() {
			blocked = verdict
		}
	}
	return blocked
}

// HasAddresses reports whether any entry allows an address or a CIDR.
func (j *Judge) HasAddresses() bool { return len(j.addresses) > 0 }

// HasPrivateNames reports whether any name may resolve to a private address.
func (j *Judge) HasPrivateNames() bool {
	return slices.ContainsFunc(j.names, func(entry Entry) bool { return entry.Private })
}

// MayBePrivate reports whether an entry lets a name resolve to a private address.
func (j *Judge) MayBePrivate(name string) bool {
	return slices.ContainsFunc(j.names, func(entry Entry) bool { return entry.Private && coversName(entry.Destination, name) })
}

// Bypasses reports whether network.no_proxy covers a target.
func (j *Judge) Bypasses(t Target) bool {
	return AnyCovers(j.NoProxy, t)
}

func (j *Judge) findDenial(t Target) (Entry, bool) {
	for _, form := range []Target{
		{Name: t.Name, Port: t.Port},
		{Address: t.Address, Port: t.Port},
		{Address: behindNAT64(t.Address), Port: t.Port},
	} {
		for _, entry := range j.Deny {
			if covers(entry, form) {
				return Entry{Destination: entry, Source: SourceDeny}, true
			}
		}
		if change, ok := j.latestChange(form); ok && change.Revoked {
			return Entry{Destination: change.Destination, Source: SourceRevocation}, true
		}
	}
	return Entry{}, false
}

func (j *Judge) latestChange(t Target) (Change, bool) {
	for _, change := range slices.Backward(j.Changes) {
		if covers(change.Destination, t) {
			return change, true
		}
	}
	return Change{}, false
}

func (j *Judge) findAddressEntry(t Target) (Entry, bool) {
	for _, entry := range j.addresses {
		if covers(entry.Destination, t) && (!entry.Private || !j.IsReserved(t.Address)) {
			return entry, true
		}
	}
	return Entry{}, false
}

func (j *Judge) findNameEntry(t Target, isPublic bool) (Entry, bool) {
	if !policy.IsHostName(t.Name) {
		return Entry{}, false
	}
	for _, entry := range j.names {
		if covers(entry.Destination, t) && (isPublic || entry.Private) {
			return entry, true
		}
	}
	return Entry{}, false
}

func verdictBy(entry Entry, allowed bool) Verdict {
	verb := " has "
	if entry.Source == SourceGrant || entry.Source == SourceRevocation {
		verb = " was run for "
	}
	return Verdict{Allowed: allowed, Entry: entry, Reason: entry.Source + verb + entry.String()}
}
