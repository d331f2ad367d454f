package network

import (
	"net/netip"
	"slices"
	"strings"
)

// ResolvConf is what matters here of a resolv.conf.
type ResolvConf struct {
	Servers []netip.Addr
	// Behind are the servers that Docker's resolver forwards to, which it lists in a comment.
	Behind []netip.Addr
	Search []string
}

// ParseResolvConf skips whatever it does not understand, as a C library does.
func ParseResolvConf(text string) (conf ResolvConf) {
	const maxEntries = 32
	addresses := func(to []netip.Addr, words []string) []netip.Addr {
		for _, word := range words {
			if a, err := netip.ParseAddr(strings.Trim(word, "[]")); err == nil && len(to) < maxEntries {
				to = append(to, a.Unmap())
			}
		}
		return to
	}
	for line := range strings.Lines(text) {
		switch words := strings.Fields(strings.ToLower(line)); {
		case len(words) < 2:
		case words[0] == "nameserver":
			conf.Servers = addresses(conf.Servers, words[1:2])
		case words[0] == "search" || words[0] == "domain":
			conf.Search = words[1:min(len(words), maxEntries)]
		case words[0] == "#" && words[1] == "extservers:":
			conf.Behind = addresses(conf.Behind, words[2:])
		}
	}
	return conf
}

// PointAtGateway returns a resolv.conf that has the gateway for its one server, and is otherwise the same.
func PointAtGateway(text string) string {
	lines := slices.DeleteFunc(slices.Collect(strings.Lines(text)), func(line string) bool {
		return strings.HasPrefix(strings.ToLower(strings.TrimSpace(line)), "nameserver")
	})
	return "nameserver " + Address4.String() + "\n" + strings.Join(lines, "")
}
