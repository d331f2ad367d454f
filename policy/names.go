package policy

import (
	"iter"
	"slices"
	"strings"
)

// wildcardsAbove yields the wildcards that cover a name, narrowest first. A wildcard is the first of its own.
func wildcardsAbove(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		_, parent, more := strings.Cut(name, ".")
		for more && yield("*."+parent) {
			_, parent, more = strings.Cut(parent, ".")
		}
	}
}

// namesCovering returns a name, and then the wildcards that cover it.
func namesCovering(name string) []string {
	return slices.AppendSeq([]string{name}, wildcardsAbove(name))
}

// countrySuffixLabels are those under which most countries register domains, as in co.uk and com.au.
var countrySuffixLabels = []string{"ac", "co", "com", "edu", "go", "gov", "ne", "net", "or", "org"}

// isPublicSuffix approximates the Public Suffix List, which is too large to link into the shim for a warning.
func isPublicSuffix(name string) bool {
	label, parent, hasParent := strings.Cut(name, ".")
	return !hasParent || (len(parent) == 2 && slices.Contains(countrySuffixLabels, label))
}

// registeredDomain returns the part of a name that someone registered, such as example.com or example.co.uk.
func registeredDomain(name string) string {
	for {
		_, parent, hasParent := strings.Cut(name, ".")
		if !hasParent || isPublicSuffix(parent) {
			return name
		}
		name = parent
	}
}

// nameIndex tells whether a list of entries has a name and a port in common with a host, without going through the list.
type nameIndex struct {
	// own has the ports of each name or wildcard in the list, and below has those of the names under each wildcard.
	own, below portsByName
}

type portsByName map[string]map[uint16]bool

func (p portsByName) add(name string, port uint16) {
	if p[name] == nil {
		p[name] = map[uint16]bool{}
	}
	p[name][port] = true
}

func (p portsByName) overlaps(name string, port uint16) bool {
	ports := p[name]
	return ports[0] || ports[port] || (port == 0 && len(ports) > 0)
}

// newNameIndex leaves out the entries that are addresses.
func newNameIndex(entries []Destination) nameIndex {
	index := nameIndex{own: portsByName{}, below: portsByName{}}
	for _, entry := range entries {
		if entry.Name == "" {
			continue
		}
		index.own.add(entry.Name, entry.Port)
		for wildcard := range wildcardsAbove(entry.Name) {
			index.below.add(wildcard, entry.Port)
		}
	}
	return index
}

func (x nameIndex) overlaps(host Destination) bool {
	return x.below.overlaps(host.Name, host.Port) ||
		slices.ContainsFunc(namesCovering(host.Name), func(name string) bool { return x.own.overlaps(name, host.Port) })
}
