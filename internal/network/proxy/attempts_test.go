package proxy

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestRecordsOfFlows(t *testing.T) {
	const open, public, allowlist = policy.EgressOpen, policy.EgressPublic, policy.EgressAllowlist
	const tcp, udp, icmp = unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_ICMP
	type modes struct {
		enforced, watched policy.EgressMode
		learn             bool
	}
	enforcing := modes{enforced: allowlist, watched: allowlist}
	auditing := modes{enforced: open, watched: allowlist}
	learning := modes{enforced: public, watched: allowlist, learn: true}

	for name, tc := range map[string]struct {
		modes
		protocol    uint8
		destination string
		// want has the action and the entries, with "private" before those of network.allow_private.
		want string
	}{
		"allowed":            {enforcing, tcp, "203.0.113.1:443", ""},
		"unresolved address": {enforcing, tcp, "203.0.113.9:22", "blocked 203.0.113.9:22"},
		"other port":         {enforcing, tcp, "203.0.113.1:22", "blocked site.test:22"},
		"QUIC":               {enforcing, udp, "203.0.113.1:443", "blocked"},
		"ping":               {enforcing, icmp, "203.0.113.1:0", "blocked"},
		"private address":    {enforcing, tcp, "10.0.0.1:443", "blocked private site.test:443"},
		"reserved address":   {enforcing, tcp, "169.254.7.7:443", "blocked"},

		"audit, allowed name":    {auditing, tcp, "203.0.113.1:443", "allowed site.test:443"},
		"audit, private address": {auditing, tcp, "10.0.0.1:443", "would-block site.test:443 10.0.0.1:443"},
		"audit, not listed":      {auditing, icmp, "203.0.113.9:0", "would-block 203.0.113.9"},
		"audit, listed range":    {modes{open, public, false}, tcp, "10.0.5.1:5432", "allowed 10.0.5.0/24:5432"},
		"audit, public address":  {modes{open, public, false}, tcp, "203.0.113.9:22", "allowed"},
		"audit, below a floor":   {modes{public, allowlist, false}, tcp, "10.0.0.2:22", "blocked 10.0.0.2:22"},

		"learn, other port":      {learning, tcp, "203.0.113.1:22", "would-block site.test:22"},
		"learn, private address": {learning, tcp, "10.0.0.1:443", "blocked private site.test:443"},
		"learn, listed range":    {learning, tcp, "10.0.5.5:5432", "would-block 10.0.5.0/24:5432 db.test:5432"},
	} {
		t.Run(name, func(t *testing.T) {
			rules := testRules(t)
			rules.Enforced = tc.enforced
			rules.Watched = tc.watched
			rules.Learn = tc.learn
			p, log := newTestProxy(rules)
			p.names.record("site.test", addresses("203.0.113.1", "10.0.0.1", "169.254.7.7"))
			p.names.record("db.test", addresses("10.0.5.5"))

			s := p.current.Load()
			d, verdict := p.decide(s, remote{tc.protocol, netip.MustParseAddrPort(tc.destination)})
			p.reportFlow(s, d, verdict)

			var words []string
			for _, attempt := range log.attempts() {
				words = append(append(words, attempt.Action), attempt.Allow...)
				for _, entry := range attempt.AllowPrivate {
					words = append(words, "private", entry)
				}
			}
			assert.Equal(t, tc.want, strings.Join(words, " "))
		})
	}
}
