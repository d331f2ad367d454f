package policy

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"
)

// destination is one entry of network.allow: a name or a range of addresses.
type destination struct {
	name   string // lower case; a leading "*." matches any name below it
	prefix netip.Prefix
	port   uint16 // zero is every port
}

var errDestination = errors.New("is not a destination; write a name, *.name, an address or a CIDR, then :PORT if you wish, with no scheme or path")

func parseDestination(s string) (destination, error) {
	var dest destination
	host := strings.ToLower(s)
	// A bare IPv6 address has several colons; with a port it has brackets or a /bits.
	if i := strings.LastIndexByte(host, ':'); i >= 0 && (strings.Count(host, ":") == 1 || strings.ContainsAny(host[:i], "]/")) {
		port, err := strconv.ParseUint(host[i+1:], 10, 16)
		if err != nil || port == 0 {
			return dest, errDestination
		}
		host, dest.port = host[:i], uint16(port)
	}
	if strings.HasPrefix(host, "[") {
		host = strings.Replace(host[1:], "]", "", 1)
	}
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		addr = addr.Unmap()
		dest.prefix = netip.PrefixFrom(addr, addr.BitLen())
	} else if prefix, err := netip.ParsePrefix(host); err == nil {
		dest.prefix = prefix.Masked()
	} else if dest.name = strings.TrimSuffix(host, "."); !isHostName(strings.TrimPrefix(dest.name, "*.")) {
		return dest, errDestination
	}
	return dest, nil
}

func isHostName(name string) bool {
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

func (d destination) String() string {
	host := d.name
	if host == "" {
		host = d.prefix.String()
	}
	if d.port == 0 {
		return host
	}
	return host + ":" + strconv.Itoa(int(d.port))
}
