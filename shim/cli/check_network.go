package cli

import (
	"net/netip"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// checkedNetwork is the part of check's output that has the network settings, under the keys that a policy uses.
type checkedNetwork struct {
	Allow         []string `json:"allow,omitempty"`
	Presets       []string `json:"presets,omitempty"`
	AllowPrivate  []string `json:"allow_private,omitempty"`
	Deny          []string `json:"deny,omitempty"`
	Learn         bool     `json:"learn,omitempty"`
	Proxy         string   `json:"proxy,omitempty"`
	NoProxy       []string `json:"no_proxy,omitempty"`
	ProxyAuthFile string   `json:"proxy_auth_file,omitempty"`
	CAFile        string   `json:"ca_file,omitempty"`

	Secrets []shownSecret   `json:"secrets,omitempty"`
	HTTP    []shownHTTPRule `json:"http,omitempty"`
}

// newCheckedNetwork returns the zero value if the egress mode makes no use of the settings.
func newCheckedNetwork(d *policy.Decision) checkedNetwork {
	n := &d.Network
	if n.Watched == policy.EgressOpen || d.Egress == policy.EgressNone {
		return checkedNetwork{}
	}

	texts := func(entries []policy.Destination) (all []string) {
		for _, entry := range entries {
			all = append(all, entry.String())
		}
		return all
	}
	settings := checkedNetwork{
		Allow:         texts(n.Allow),
		AllowPrivate:  texts(n.AllowPrivate),
		Deny:          texts(n.Deny),
		Learn:         n.Learn,
		NoProxy:       texts(n.NoProxy),
		ProxyAuthFile: n.ProxyAuthFile,
		CAFile:        n.CAFile,
		Secrets:       showSecrets(n.Secrets),
		HTTP:          showHTTPRules(n.HTTP),
	}
	for _, preset := range n.Presets {
		settings.Presets = append(settings.Presets, preset.Name)
	}
	if n.HasProxy() {
		settings.Proxy = proxyURL(n.Proxy)
	}
	return settings
}

// proxyURL returns network.proxy as a policy would have it.
func proxyURL(proxy policy.Destination) string {
	if proxy.Name != "" {
		return "http://" + proxy.String()
	}
	return "http://" + netip.AddrPortFrom(proxy.Prefix.Addr(), proxy.Port).String()
}

// lines returns a line for each setting that is set. It leaves out learn, which is among the decision's changes.
func (n checkedNetwork) lines() []string {
	var lines []string
	add := func(key string, values ...string) {
		if text := strings.Join(values, ", "); text != "" {
			lines = append(lines, key+": "+text)
		}
	}
	add("allow", n.Allow...)
	add("presets", n.Presets...)
	add("allow_private", n.AllowPrivate...)
	add("deny", n.Deny...)
	add("proxy", n.Proxy)
	add("no_proxy", n.NoProxy...)
	add("proxy_auth_file", n.ProxyAuthFile)
	add("ca_file", n.CAFile)
	for _, secret := range n.Secrets {
		add("secret", secret.describe())
	}
	for _, rule := range n.HTTP {
		for _, line := range rule.lines() {
			add("http", line)
		}
	}
	return lines
}
