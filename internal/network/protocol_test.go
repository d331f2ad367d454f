package network

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// The samples in testdata are lines that were captured from the pipes between a real shim and its gateway.
// Those in first-release are from commit e778ee0, and must never be edited.

func readSample(t *testing.T, name string) []string {
	data, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	return slices.Collect(strings.Lines(string(data)))
}

// decodeWhole fails the test if line has a field that T lacks.
func decodeWhole[T any](t *testing.T, line string) T {
	var message T
	decoder := json.NewDecoder(strings.NewReader(line))
	decoder.DisallowUnknownFields()
	require.NoError(t, decoder.Decode(&message))
	return message
}

// sampleConfig is what the config in each release's samples means.
func sampleConfig() *Config {
	return &Config{
		Enforced: policy.EgressAllowlist,
		Network: policy.Network{
			Watched: policy.EgressAllowlist,
			Allow: []policy.Destination{
				{Name: "site.test", Port: 443},
				{Name: "*.wild.test"},
				{Prefix: netip.MustParsePrefix("10.0.5.0/24"), Port: 5432},
			},
			Resolvers:  []netip.Addr{netip.MustParseAddr("192.0.2.53")},
			ResolvConf: "/etc/resolv.conf",
		},
		SharedStack: true,
		Docker:      true,
		Count:       true,
		Conf: ResolvConf{
			Servers: []netip.Addr{DockerResolver},
			Behind:  []netip.Addr{netip.MustParseAddr("192.0.2.54")},
			Search:  []string{"a.test", "b.test"},
		},
	}
}

// sampleReports is what each release's sample reports mean, given the first one.
func sampleReports(first Report) []Report {
	address := netip.MustParseAddr("203.0.113.9")
	allow := []string{"203.0.113.9:22"}
	return []Report{
		first,
		{Attempt: &Attempt{Action: Blocked, Protocol: "tcp", Address: address, Port: 22, Allow: allow}},
		{Attempt: &Attempt{Action: Blocked, Protocol: "dns", Name: "other.test", Allow: []string{"other.test"}}},
		{Blocked: 2},
		{Attempt: &Attempt{Action: Unrecorded, Dropped: 52}},
		{Attempt: &Attempt{Action: WouldBlock, Protocol: "tcp", Address: address, Port: 22, Allow: allow}},
	}
}

func sampleMoved() *MovedInterfaces {
	address := netip.MustParseAddr
	prefix := netip.MustParsePrefix
	return &MovedInterfaces{Interfaces: []netns.Interface{{
		Name:      "eth0",
		MAC:       "02:00:00:00:00:02",
		MTU:       1500,
		Addresses: []netip.Prefix{prefix("10.9.0.2/24"), prefix("fd09::2/64"), prefix("fe80::ff:fe00:2/64")},
		Routes: []netns.Route{
			{To: prefix("0.0.0.0/0"), Gateway: address("10.9.0.1"), Protocol: unix.RTPROT_BOOT},
			{To: prefix("10.9.0.0/24"), Source: address("10.9.0.2"), Scope: unix.RT_SCOPE_LINK, Protocol: unix.RTPROT_KERNEL},
			{To: prefix("fd09::/64"), Metric: 256, Protocol: unix.RTPROT_KERNEL},
			{To: prefix("fe80::/64"), Metric: 256, Protocol: unix.RTPROT_KERNEL},
			{To: prefix("::/0"), Gateway: address("fd09::1"), Metric: 1024, Protocol: unix.RTPROT_BOOT},
		},
		Neighbours: map[netip.Addr]string{address("10.9.0.77"): "02:00:00:00:00:77"},
	}}}
}

func TestGatewayReadsTheFirstReleasesConfig(t *testing.T) {
	line := readSample(t, "first-release/config.json")[0]

	config, err := Protocol.DecodeConfig([]byte(line))
	require.NoError(t, err)
	assert.Equal(t, sampleConfig(), config)
	assert.Equal(t, *config, decodeWhole[Config](t, line))
}

func TestCurrentConfigsMatchTheirSamples(t *testing.T) {
	start := sampleConfig()
	start.ReportMoved = true

	for name, want := range map[string]*Config{
		"current/config.json":         start,
		"current/restore-config.json": {Restore: sampleMoved()},
	} {
		line := readSample(t, name)[0]

		decoded, err := Protocol.DecodeConfig([]byte(line))
		require.NoError(t, err)
		assert.Equal(t, want, decoded, name)

		encoded, err := Protocol.EncodeConfig(want)
		require.NoError(t, err)
		assert.JSONEq(t, line, string(encoded), name)
	}
}

// Reports are checked in both directions: an old shim reads a new gateway's after an upgrade, and a new shim reads an
// old gateway's after a rollback.
func TestReportsMatchTheirSamples(t *testing.T) {
	for name, want := range map[string][]Report{
		"first-release/reports.jsonl": sampleReports(Report{}),
		"first-release/failure.json":  {{Error: "make a copy of eth0: file exists"}},
		"current/reports.jsonl":       sampleReports(Report{Moved: sampleMoved()}),
	} {
		lines := readSample(t, name)
		require.Len(t, lines, len(want), name)

		for i, line := range lines {
			assert.Equal(t, want[i], decodeWhole[Report](t, line), name)

			encoded, err := json.Marshal(want[i])
			require.NoError(t, err)
			assert.JSONEq(t, line, string(encoded), name)
		}
	}
}

// A config has egress modes as numbers, so their order is part of the protocol.
func TestEgressModesKeepTheirNumbers(t *testing.T) {
	modes := []policy.EgressMode{policy.EgressOpen, policy.EgressPublic, policy.EgressAllowlist, policy.EgressNone}
	encoded, err := json.Marshal(modes)
	require.NoError(t, err)
	assert.JSONEq(t, "[0, 1, 2, 3]", string(encoded))
}
