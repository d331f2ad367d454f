package packet

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// udpPacket goes from 10.0.0.1:1 to 10.0.0.2:7.
const udpPacket = "\x45\x00\x00\x1c\x00\x00\x00\x00\x40\x11\x00\x00\x0a\x00\x00\x01\x0a\x00\x00\x02" +
	"\x00\x01\x00\x07\x00\x08\x00\x00"

func tcpFlow(source, destination string) Flow {
	return Flow{unix.IPPROTO_TCP, netip.MustParseAddrPort(source), netip.MustParseAddrPort(destination)}
}

var testFlows = []Flow{tcpFlow("10.0.0.1:40000", "203.0.113.1:443"), tcpFlow("[fd00::1]:40000", "[2001:db8::1]:443")}

func TestParse(t *testing.T) {
	p, ok := Parse([]byte(udpPacket))
	require.True(t, ok)
	assert.Equal(t, "udp", ProtocolName(p.Protocol))
	assert.Equal(t, "10.0.0.1:1 10.0.0.2:7", p.Source.String()+" "+p.Destination.String())

	for length := range len(udpPacket) {
		_, ok := Parse([]byte(udpPacket[:length]))
		assert.False(t, ok, "%d bytes", length)
	}
}

func TestAnInjectedPacketHasItsVerdictAndAValidChecksum(t *testing.T) {
	for _, flow := range testFlows {
		var frame bytes.Buffer
		Probe(flow, 77).Inject(&frame, Provoke)
		assert.Equal(t, byte(Provoke), header.Ethernet(frame.Bytes()).SourceAddress()[5])

		p, ok := Parse(frame.Bytes()[header.EthernetMinimumSize:])
		require.True(t, ok)
		assert.Equal(t, flow, p.Flow)
		assert.EqualValues(t, 77, p.Sequence())
		// The payload is one zero byte.
		source, destination := toTCPIP(flow.Source.Addr()), toTCPIP(flow.Destination.Addr())
		assert.True(t, header.TCP(p.transport).IsChecksumValid(source, destination, 0, 1))
	}
}

func FuzzPacket(f *testing.F) {
	f.Add([]byte(udpPacket))
	for _, flow := range testFlows {
		f.Add(Probe(flow, 1).data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, ok := Parse(data)
		if !ok {
			return
		}
		if p.Protocol == unix.IPPROTO_TCP {
			p.Sequence()
		}

		var frame bytes.Buffer
		p.Inject(&frame, Pass)
		injected, ok := Parse(frame.Bytes()[header.EthernetMinimumSize:])
		require.True(t, ok)
		require.Equal(t, p.Flow, injected.Flow, "the kernel gets the flow that was judged")
	})
}
