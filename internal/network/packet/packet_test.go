package packet

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// udpPacket goes from 10.0.0.1:1 to 10.0.0.2:7.
const udpPacket = "\x45\x00\x00\x1c\x00\x00\x00\x00\x40\x11\x00\x00\x0a\x00\x00\x01\x0a\x00\x00\x02" +
	"\x00\x01\x00\x07\x00\x08\x00\x00"

func TestParsePacket(t *testing.T) {
	protocol, destination := parsePacket([]byte(udpPacket))
	assert.Equal(t, "udp", protocol)
	assert.Equal(t, "10.0.0.2:7", destination.String())

	_, destination = parsePacket([]byte(udpPacket[:10]))
	assert.False(t, destination.IsValid())
}

func FuzzPacket(f *testing.F) {
	f.Add([]byte(udpPacket))
	f.Fuzz(func(t *testing.T, packet []byte) {
		protocol, destination := parsePacket(packet)
		if destination.Port() != 0 {
			require.Contains(t, []string{"tcp", "udp"}, protocol)
		}
	})
}

func TestDescribeAttempt(t *testing.T) {
	const open, public, allowlist = policy.EgressOpen, policy.EgressPublic, policy.EgressAllowlist
	for name, tc := range map[string]struct {
		enforced, watched     policy.EgressMode
		protocol, destination string
		action                string
		allow                 []string
	}{
		"unresolved address": {allowlist, allowlist, "tcp", "203.0.113.9:22", network.Blocked, []string{"203.0.113.9:22"}},
		"other port":         {allowlist, allowlist, "tcp", "203.0.113.1:22", network.Blocked, []string{"site.test:22"}},
		"expired TTL":        {allowlist, allowlist, "tcp", "203.0.113.1:443", network.Blocked, []string{"203.0.113.1:443"}},
		"QUIC":               {allowlist, allowlist, "udp", "203.0.113.1:443", network.Blocked, nil},
		"name with a private address": {
			allowlist, allowlist, "tcp", "10.0.0.1:443", network.Blocked, []string{"site.test:443", "10.0.0.1:443"},
		},
		"audit, allowed name":   {open, allowlist, "tcp", "203.0.113.1:443", network.Allowed, []string{"site.test:443"}},
		"audit, listed range":   {open, public, "tcp", "10.0.5.1:5432", network.Allowed, []string{"10.0.5.0/24:5432"}},
		"audit, public address": {open, public, "tcp", "203.0.113.9:22", network.Allowed, nil},
		"audit, not listed":     {open, allowlist, "icmp", "203.0.113.9:0", network.WouldBlock, []string{"203.0.113.9"}},
		"audit, below a floor":  {public, allowlist, "tcp", "10.0.0.2:22", network.Blocked, []string{"10.0.0.2:22"}},
	} {
		t.Run(name, func(t *testing.T) {
			g := newTestGateway(fakeAllowSet{})
			g.Enforced = tc.enforced
			g.Watched = tc.watched
			require.NoError(t, g.names.record("site.test", addresses("203.0.113.1", "10.0.0.1"), time.Minute))

			attempt := g.describeAttempt(tc.protocol, netip.MustParseAddrPort(tc.destination))
			assert.Equal(t, tc.action, attempt.Action)
			assert.Equal(t, tc.allow, attempt.Allow)
		})
	}
}
