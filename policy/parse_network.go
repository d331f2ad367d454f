package policy

import (
	"errors"
	"net/netip"
	"net/url"
	"strings"
	"unicode"
)

// network reads a profile's table "network", and reports whether its mode could be read. The profile's traits must have
// been read.
func (d *decoder) network(p *profile, table *node) bool {
	f := d.fields(table, "egress", "allow", "presets", "allow_private", "deny", "learn", "resolvers",
		"proxy", "no_proxy", "proxy_auth_file", "ca_file")
	before := len(d.problems)
	p.Egress = EgressMode(d.choice(f["egress"], egressNames...))
	p.Learn = d.choice(f["learn"], "false", "true") == 1
	modeIsKnown := len(d.problems) == before

	p.Allow = parseEach(d, f["allow"], parseDestination)
	p.Presets = d.words(f["presets"], presetNames())
	p.AllowPrivate = parseEach(d, f["allow_private"], parseDestination)
	p.Deny = parseEach(d, f["deny"], parseDestination)
	p.Resolvers = parseEach(d, f["resolvers"], parseResolver)
	p.Proxy = parseConfidential(d, f["proxy"], parseProxy)
	p.NoProxy = d.noProxy(f["no_proxy"])
	p.ProxyAuthFile = parseConfidential(d, f["proxy_auth_file"], parsePath)
	p.CAFile = parseConfidential(d, f["ca_file"], parsePath)

	for _, key := range []string{"no_proxy", "proxy_auth_file"} {
		if len(items(f[key])) > 0 && f["proxy"] == nil {
			d.fail(f[key], "%s needs a proxy; add network.proxy = 'http://HOST:PORT', or remove %[1]s", key)
		}
	}
	if p.Learn && p.Egress == EgressNone {
		d.fail(f["learn"], "learn needs a network, and egress is none; set egress to allowlist, or remove learn")
	}
	for _, key := range []string{"deny", "proxy"} {
		if len(items(f[key])) > 0 && modeIsKnown && p.declaredEgress() == EgressOpen {
			d.fail(f[key], "%s cannot be enforced in profile %s, where egress is open; "+
				"set network.egress to public or allowlist", key, p.Name)
		}
	}
	return modeIsKnown
}

// parseConfidential is parseOne for a key in which someone may have put a password. Its problem omits the value.
func parseConfidential[T any](d *decoder, n *node, parse func(string) (T, error)) (value T) {
	if n == nil {
		return value
	}
	before := len(d.problems)
	text := d.text(n)
	if len(d.problems) > before {
		return value
	}
	value, err := parse(text)
	if err != nil {
		d.fail(n, "%s %v", n.Key, err)
	}
	return value
}

var errProxy = errors.New("is not the URL of an HTTP proxy; write one like http://proxy.example:3128")

// parseProxy reads http://HOST[:PORT]. An error quotes the scheme or the host at most.
func parseProxy(s string) (Destination, error) {
	if strings.Contains(s, "@") {
		return Destination{}, errors.New("has a user name or password, which a policy must not hold; " +
			"put USER:PASSWORD in a file, and name that in network.proxy_auth_file")
	}
	u, err := url.Parse(s)
	switch {
	case err != nil || u.Host == "":
		return Destination{}, errProxy
	case u.Scheme != "http":
		return Destination{}, errors.New("has the scheme " + u.Scheme + ", and only http is supported; " +
			"write http://HOST:PORT, through which HTTPS is tunneled too")
	case u.Path != "" && u.Path != "/" || strings.ContainsAny(s, "?#"):
		return Destination{}, errors.New("has a path or a query, and PAC files are not supported; " +
			"write only http://HOST:PORT")
	case strings.Contains(u.Hostname(), ":") && !strings.HasPrefix(u.Host, "["):
		return Destination{}, errProxy
	}

	proxy, err := parseDestination(strings.TrimSuffix(u.Host, ":"))
	if err != nil || strings.HasPrefix(proxy.Name, "*") || proxy.Prefix.Addr().IsMulticast() {
		return Destination{}, errProxy
	}
	if isLoopback(proxy) {
		return Destination{}, errors.New("names " + u.Hostname() + ", and a sandbox's network cannot reach the host's " +
			"loopback; make the proxy listen on a bridge address, such as 172.17.0.1, and name that")
	}
	if proxy.Port == 0 {
		proxy.Port = 80
	}
	return proxy, nil
}

// isLoopback includes the unspecified address, because Linux connects that to loopback.
func isLoopback(d Destination) bool {
	address := d.Prefix.Addr()
	return d.Name == "localhost" || strings.HasSuffix(d.Name, ".localhost") || address.IsLoopback() ||
		address == netip.IPv4Unspecified() || address == netip.IPv6Unspecified()
}

// noProxy reads a list in which each item can be a whole NO_PROXY variable, with commas between its entries.
func (d *decoder) noProxy(n *node) []Destination {
	isSeparator := func(r rune) bool { return r == ',' || unicode.IsSpace(r) }
	var all []Destination
	for _, item := range items(n) {
		for entry := range strings.FieldsFuncSeq(d.text(item), isSeparator) {
			covered, err := parseNoProxy(entry)
			if err != nil {
				d.fail(item, "%s: %s %v", item.Key, entry, err)
			}
			all = append(all, covered...)
		}
	}
	return all
}

// parseNoProxy expands one entry of NO_PROXY. A bare domain covers itself and the names below it, and one with a
// leading dot covers only those below it.
func parseNoProxy(s string) ([]Destination, error) {
	if s == "*" {
		return nil, errors.New("would leave the proxy unused; remove network.proxy instead")
	}
	if strings.HasPrefix(s, ".") {
		s = "*" + s
	}
	entry, err := parseDestination(s)
	if err != nil {
		return nil, errors.New("is not a destination; write a domain, .domain, an address or a CIDR, with an optional :PORT")
	}
	if entry.Name == "" || strings.HasPrefix(entry.Name, "*") {
		return []Destination{entry}, nil
	}
	return []Destination{entry, {Name: "*." + entry.Name, Port: entry.Port}}, nil
}
