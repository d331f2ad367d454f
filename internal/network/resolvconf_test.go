package network

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const dockerResolvConf = "nameserver 127.0.0.11\r\n" +
	"search A.test b.test\n" +
	"options ndots:0\n" +
	"\n" +
	"# ExtServers: [host(127.0.0.53) 192.0.2.53]\n"

func TestParseResolvConf(t *testing.T) {
	want := ResolvConf{
		Servers: []netip.Addr{DockerResolver},
		Behind:  []netip.Addr{netip.MustParseAddr("192.0.2.53")},
		Search:  []string{"a.test", "b.test"},
	}
	assert.Equal(t, want, ParseResolvConf(dockerResolvConf))
}

func FuzzResolvConf(f *testing.F) {
	f.Add(dockerResolvConf)
	f.Add(" NAMESERVER ::1")
	f.Fuzz(func(t *testing.T, text string) {
		original := ParseResolvConf(text)
		rewritten := ParseResolvConf(PointAtGateway(text, Address4))
		require.Equal(t, []netip.Addr{Address4}, rewritten.Servers)
		require.Equal(t, original.Search, rewritten.Search)
	})
}
