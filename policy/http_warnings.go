package policy

import (
	"slices"

	"github.com/bulkhead-runtime/bulkhead/policy/internal/suggest"
)

// httpWarnings reports http tables that do not do what they seem to, and each way round them that the profile leaves.
func (p *profile) httpWarnings(warn warnFunc) {
	if len(p.HTTP) == 0 {
		return
	}
	if p.AuditOnly {
		warn(p.httpLines[0], "the http rules of profile %s deny nothing in audit mode, and only record what they would; "+
			"remove mode once bulkhead audit --event http shows that they fit", p.Name)
	}
	if p.Learn {
		warn(p.httpLines[0], "network.learn leaves a way round the http rules of profile %s, by any other public name or "+
			"address; turn it off", p.Name)
	}

	reach := p.newReach()
	for i, table := range p.HTTP {
		reach.warnOfUnreachable(warn, p.httpLines[i], "the http rules", table.Hosts)
		if method := unusualMethod(table); method != "" {
			warn(p.httpLines[i], "%s is not a registered HTTP method, so its entry may never match; %s",
				method, suggest.Fix(method, commonMethods))
		}
	}
	p.warnOfBypasses(warn)
	p.warnOfLiftedAllowLists(warn)
}

// warnOfBypasses gives one warning for all the entries that open the same way round the same host.
func (p *profile) warnOfBypasses(warn warnFunc) {
	finder := newBypassFinder(p.HTTP, p.Deny)
	var ways []bypass
	entries := map[bypass][]string{}
	review := func(list []Destination, source string) {
		for _, entry := range list {
			way, found := finder.find(entry)
			if !found {
				continue
			}
			if entries[way] == nil {
				ways = append(ways, way)
			}
			entries[way] = append(entries[way], entry.String()+source)
		}
	}
	review(p.Allow, "")
	review(p.AllowPrivate, "")
	for _, preset := range presetsNamed(p.Presets) {
		review(preset.Entries, " (preset "+preset.Name+")")
	}

	for _, way := range ways {
		warn(p.httpLines[way.host.table], "allowing %s; %s", way.describe(shortList(entries[way])), way.fix())
	}
}

// warnOfLiftedAllowLists reports a table that allows every request to a host for which another lists requests. The lists
// are joined, so the narrower one has no effect.
func (p *profile) warnOfLiftedAllowLists(warn warnFunc) {
	allowsAll := func(table HTTPRule) bool { return slices.Contains(table.Allow, RequestPattern{"*", "/**"}) }
	var opened []Destination
	for _, table := range p.HTTP {
		if allowsAll(table) {
			opened = append(opened, table.Hosts...)
		}
	}

	index := newNameIndex(opened)
	for i, table := range p.HTTP {
		if hosts := entriesWhere(index.overlaps, table.Hosts); hosts != "" && table.Allow != nil && !allowsAll(table) {
			warn(p.httpLines[i], "allow does not limit %s, because another table allows * /** there and the two are joined; "+
				"narrow the hosts of that table, or use deny in this one", hosts)
		}
	}
}

var commonMethods = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}

// otherMethods are the rest of those that servers implement: HTTP's own, WebDAV's with its extensions, and caches' PURGE.
var otherMethods = []string{
	"CONNECT", "TRACE", "QUERY", "PURGE", "LINK", "UNLINK",
	"PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "SEARCH", "ACL", "BIND", "REBIND", "UNBIND",
	"REPORT", "CHECKIN", "CHECKOUT", "UNCHECKOUT", "MERGE", "UPDATE", "LABEL", "MKACTIVITY", "MKWORKSPACE", "MKCALENDAR",
	"VERSION-CONTROL", "BASELINE-CONTROL", "ORDERPATCH", "MKREDIRECTREF", "UPDATEREDIRECTREF",
}

// unusualMethod returns the first method of a table that is probably mistyped.
func unusualMethod(table HTTPRule) string {
	for _, entry := range slices.Concat(table.Deny, table.Allow) {
		if method := entry.Method; method != "*" && !slices.Contains(commonMethods, method) &&
			!slices.Contains(otherMethods, method) {
			return method
		}
	}
	return ""
}
