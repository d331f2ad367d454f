package policy

import (
	"fmt"
	"slices"
	"strings"
)

// bypassKind is a way in which an allowed destination can reach a server without meeting its http rules.
type bypassKind int

const (
	byOtherPort bypassKind = iota
	byOtherName
	byAddress
)

// ruledHost is one of the hosts of an http table.
type ruledHost struct {
	Destination
	// table is an index into the profile's tables.
	table int
}

// bypass is a way round the http rules of a host.
type bypass struct {
	kind bypassKind
	host ruledHost
}

// describe returns a clause that says what the entries let a workload do.
func (b bypass) describe(entries string) string {
	switch b.kind {
	case byOtherPort:
		return fmt.Sprintf("%s leaves a way round the http rules for %s, by another port", entries, b.host)
	case byOtherName:
		return fmt.Sprintf("%s may leave a way round the http rules for %s, by another name of the same server",
			entries, b.host)
	default:
		return fmt.Sprintf("%s may leave a way round the http rules for %s, by an address of the same server",
			entries, b.host)
	}
}

// fix says how to close the way in a policy.
func (b bypass) fix() string {
	switch b.kind {
	case byOtherPort:
		return "allow only the port that the rules name, or remove the port from hosts so that they hold on every port"
	case byOtherName:
		return "add it to the hosts of an http table, or stop allowing it (network.deny takes a host out of a preset)"
	default:
		return "allow names in place of addresses, with network.allow_private for a name whose address is private"
	}
}

// unrelatedPorts belong to mail, DNS, directories, databases and message queues. Another name that is allowed only on one
// of these is not taken for an alias of a web server.
var unrelatedPorts = []uint16{25, 53, 123, 389, 465, 587, 636, 993, 1433, 1521, 3306, 5432, 5671, 5672, 6379, 9092, 27017}

// bypassFinder compares allowed destinations with the hosts of http tables. It knows only how they are spelled.
type bypassFinder struct {
	ruled, denied destinationSet
	// first stands for all of the hosts when the entry is an address, which could be that of any of them.
	first ruledHost
	// byName has a host for each name and wildcard in the tables.
	byName map[string]ruledHost
	// byRelation has a host for each domain that the hosts are in, each wildcard above them, and each short name that a
	// resolver's search list could expand to one of them.
	byRelation map[string]ruledHost

	tables []HTTPRule
	// hostsOf has the hosts of each table. withAllow and withTools have those of the tables that set these lists.
	hostsOf              []destinationSet
	withAllow, withTools destinationSet
	// onePort has, for each name and each wildcard above it, a host of each table that names it with a port.
	onePort map[string][]ruledHost
}

func newBypassFinder(tables []HTTPRule, deny []Destination) *bypassFinder {
	f := &bypassFinder{
		ruled:      destinationSet{},
		denied:     newDestinationSet(deny),
		byName:     map[string]ruledHost{},
		byRelation: map[string]ruledHost{},
		tables:     tables,
		hostsOf:    make([]destinationSet, len(tables)),
		withAllow:  destinationSet{},
		withTools:  destinationSet{},
		onePort:    map[string][]ruledHost{},
	}
	// Going backward leaves the policy's earliest host under each key.
	for i, table := range slices.Backward(tables) {
		f.indexTable(i)
		for _, destination := range slices.Backward(table.Hosts) {
			host := ruledHost{destination, i}
			f.first = host
			f.ruled[destination] = true
			f.byName[host.Name] = host

			shortName, _, _ := strings.Cut(host.Name, ".")
			f.byRelation[shortName] = host
			f.byRelation[registeredDomain(host.Name)] = host
			for wildcard := range wildcardsAbove(host.Name) {
				f.byRelation[wildcard] = host
			}
		}
	}
	return f
}

func (f *bypassFinder) indexTable(i int) {
	table := f.tables[i]
	f.hostsOf[i] = newDestinationSet(table.Hosts)
	for _, host := range table.Hosts {
		f.withAllow[host] = f.withAllow[host] || table.Allow != nil
		f.withTools[host] = f.withTools[host] || table.MCPTools != nil
		for _, name := range namesCovering(host.Name) {
			if others := f.onePort[name]; host.Port != 0 && (others == nil || others[len(others)-1].table != i) {
				f.onePort[name] = append(others, ruledHost{host, i})
			}
		}
	}
}

// findLooserPort is find for an entry that some table covers. That table may lack what another has for one port alone.
func (f *bypassFinder) findLooserPort(entry Destination) (bypass, bool) {
	for _, name := range namesCovering(entry.Name) {
		for _, host := range f.onePort[name] {
			// other has the narrower of the two names, with the entry's port.
			other := entry
			if name == entry.Name {
				other.Name = host.Name
			} else if name != host.Name {
				continue
			}
			hasOwnTable := other.Port != 0 && f.ruled[other]
			if hasOwnTable || f.hostsOf[host.table].covers(other) || f.denied.covers(other) {
				continue
			}
			table := f.tables[host.table]
			if len(table.Deny) > 0 || (table.Allow != nil && !f.withAllow.covers(other)) ||
				(table.MCPTools != nil && !f.withTools.covers(other)) {
				return bypass{byOtherPort, host}, true
			}
		}
	}
	return bypass{}, false
}

// find returns the way round that allowing an entry opens, if there is one.
func (f *bypassFinder) find(entry Destination) (bypass, bool) {
	if len(f.ruled) == 0 || f.denied.covers(entry) {
		return bypass{}, false
	}
	if f.ruled.covers(entry) {
		return f.findLooserPort(entry)
	}
	if entry.Name == "" {
		return bypass{byAddress, f.first}, true
	}
	for _, name := range namesCovering(entry.Name) {
		if host, found := f.byName[name]; found {
			return bypass{byOtherPort, host}, true
		}
	}
	for _, key := range []string{entry.Name, registeredDomain(entry.Name)} {
		host, found := f.byRelation[key]
		if found && (entry.Port == host.Port || !slices.Contains(unrelatedPorts, entry.Port)) {
			return bypass{byOtherName, host}, true
		}
	}
	return bypass{}, false
}

// HTTPBypass returns a clause that says how allowing one more destination would let a workload avoid the HTTP rules, or ""
// if nothing in its spelling suggests that it would. [Policy.Warnings] says the same of a profile's own entries.
func (n *Network) HTTPBypass(entry Destination) string {
	way, found := newBypassFinder(n.HTTP, n.Deny).find(entry)
	if !found {
		return ""
	}
	return way.describe(entry.String())
}
