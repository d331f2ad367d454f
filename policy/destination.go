package policy

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"
)

// Destination is one entry of network.allow: a name or a range of addresses.
type Destination struct {
	// Name is in lower case. A leading "*." matches any name below the rest.
	Name string
	// Prefix is set if Name is not.
	Prefix netip.Prefix
	// Port is zero for every port.
	Port uint16
}

var errDestination = errors.New("is not a destination; " +
	"write a name, *.name, an address or a CIDR, then :PORT if you wish, with no scheme or path")

// ParseDestination parses an entry as a policy would have it. The error completes a sentence that starts with the entry.
func ParseDestination(s string) (Destination, error) { return parseDestination(s) }

func parseDestination(s string) (Destination, error) {
	var dest Destination
	host := strings.ToLower(s)
	// A bare IPv6 address has several colons; with a port it has brackets or a /bits.
	i := strings.LastIndexByte(host, ':')
	if i >= 0 && (strings.Count(host, ":") == 1 || strings.ContainsAny(host[:i], "]/")) {
		port, err := strconv.ParseUint(host[i+1:], 10, 16)
		if err != nil || port == 0 {
			return dest, errDestination
		}
		host = host[:i]
		dest.Port = uint16(port)
	}
	if strings.HasPrefix(host, "[") {
		host = strings.Replace(host[1:], "]", "", 1)
	}
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		addr = addr.Unmap()
		dest.Prefix = netip.PrefixFrom(addr, addr.BitLen())
		return dest, nil
	}
	if prefix, err := netip.ParsePrefix(host); err == nil {
		dest.Prefix = prefix.Masked()
		return dest, nil
	}
	dest.Name = strings.TrimSuffix(host, ".")
	if !IsHostName(strings.TrimPrefix(dest.Name, "*.")) {
		return dest, errDestination
	}
	return dest, nil
}

// IsHostName reports whether network.allow could list a name, which is in lower case with no final dot.
func IsHostName(name string) bool {
	labels := strings.Split(name, ".")
	for _, label := range labels {
		if label == "" || len(label) > 63 || strings.Trim(label, "abcdefghijklmnopqrstuvwxyz0123456789-_") != "" {
			return false
		}
	}
	// A numeric last label is a mistyped address.
	return len(name) <= 253 && strings.Trim(labels[len(labels)-1], "0123456789") != ""
}

func parseResolver(s string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(s)
	if err != nil {
		return addr, errors.New("is not an IP address; write one like 10.96.0.10")
	}
	return addr, nil
}

// String returns the entry as a policy would have it.
func (d Destination) String() string {
	host := d.Name
	if host == "" {
		host = d.Prefix.String()
	}
	if d.Port == 0 {
		return host
	}
	return host + ":" + strconv.Itoa(int(d.Port))
}
