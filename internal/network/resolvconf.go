package network

import (
	"net/netip"
	"slices"
	"strings"
)

// maxResolvConfEntries bounds each list in a ResolvConf, because the file may come from the container's image.
const maxResolvConfEntries = 32

// ResolvConf has the parts of a resolv.conf that the gateway uses.
type ResolvConf struct {
	// Servers has the addresses in the nameserver lines.
	Servers []netip.Addr
	// Behind has the upstream servers of Docker's embedded DNS server, which Docker lists in an "# ExtServers:" comment.
	Behind []netip.Addr
	// Search has the search domains, in lower case.
	Search []string
}

// ParseResolvConf parses a resolv.conf. Like the C library, it skips whatever it does not understand.
func ParseResolvConf(text string) ResolvConf {
	var conf ResolvConf
	for line := range strings.Lines(text) {
		fields := strings.Fields(strings.ToLower(line))
		if len(fields) < 2 {
			continue
		}
		switch {
		case fields[0] == "nameserver":
			conf.Servers = appendAddresses(conf.Servers, fields[1:2])
		case fields[0] == "search" || fields[0] == "domain":
			conf.Search = fields[1:min(len(fields), maxResolvConfEntries)]
		case fields[0] == "#" && fields[1] == "extservers:":
			conf.Behind = appendAddresses(conf.Behind, fields[2:])
		}
	}
	return conf
}

// appendAddresses appends the fields that are IP addresses. Docker puts brackets around its list.
func appendAddresses(list []netip.Addr, fields []string) []netip.Addr {
	for _, field := range fields {
		address, err := netip.ParseAddr(strings.Trim(field, "[]"))
		if err == nil && len(list) < maxResolvConfEntries {
			list = append(list, address.Unmap())
		}
	}
	return list
}

// PointAtGateway rewrites a resolv.conf so that the gateway's address is its only name server. Other lines are kept.
func PointAtGateway(text string, address netip.Addr) string {
	lines := slices.Collect(strings.Lines(text))
	lines = slices.DeleteFunc(lines, func(line string) bool {
		return strings.HasPrefix(strings.ToLower(strings.TrimSpace(line)), "nameserver")
	})
	return "nameserver " + address.String() + "\n" + strings.Join(lines, "")
}
