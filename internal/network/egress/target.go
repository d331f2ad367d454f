package egress

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Target is where a connection goes. It has a name, an address, or both.
type Target struct {
	// Name is in lower case, with no trailing dot.
	Name    string     `json:",omitempty"`
	Address netip.Addr `json:",omitzero"`
	// Port is 0 for a protocol that has no ports, such as ICMP. Only an entry without a port covers that.
	Port uint16 `json:",omitempty"`
}

// Contains reports whether outer covers everything that inner does. A name never contains an address, nor the reverse.
func Contains(outer, inner policy.Destination) bool {
	if !coversPort(outer, inner.Port) {
		return false
	}
	if inner.Name != "" {
		return coversName(outer, inner.Name)
	}
	return outer.Prefix.Contains(inner.Prefix.Addr()) && outer.Prefix.Bits() <= inner.Prefix.Bits()
}

// AnyCovers reports whether one of the entries covers a target.
func AnyCovers(entries []policy.Destination, t Target) bool {
	return slices.ContainsFunc(entries, func(entry policy.Destination) bool { return covers(entry, t) })
}

func covers(entry policy.Destination, t Target) bool {
	return coversPort(entry, t.Port) && (coversName(entry, t.Name) || entry.Prefix.Contains(t.Address))
}

func coversPort(entry policy.Destination, port uint16) bool {
	return entry.Port == 0 || entry.Port == port
}

func coversName(entry policy.Destination, name string) bool {
	if entry.Name == "" {
		return false
	}
	suffix, isWildcard := strings.CutPrefix(entry.Name, "*")
	return name == entry.Name || (isWildcard && strings.HasSuffix(name, suffix))
}

// NameEntry returns the entry that allows exactly the target's name and port.
func (t Target) NameEntry() string {
	return policy.Destination{Name: t.Name, Port: t.Port}.String()
}

// AddressEntry returns the entry that allows exactly the target's address and port.
func (t Target) AddressEntry() string {
	if t.Port == 0 {
		return t.Address.String()
	}
	return netip.AddrPortFrom(t.Address, t.Port).String()
}
