package network

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const dockers = "nameserver 127.0.0.11\r\nsearch A.test b.test\noptions ndots:0\n\n# ExtServers: [host(127.0.0.53) 192.0.2.53]\n"

func TestParseResolvConf(t *testing.T) {
	assert.Equal(t, "{[127.0.0.11] [192.0.2.53] [a.test b.test]}", fmt.Sprint(ParseResolvConf(dockers)))
}

func FuzzResolvConf(f *testing.F) {
	f.Add(dockers)
	f.Add(" NAMESERVER ::1")
	f.Fuzz(func(t *testing.T, text string) {
		before, after := ParseResolvConf(text), ParseResolvConf(PointAtGateway(text))
		require.Equal(t, []netip.Addr{Address4}, after.Servers)
		require.Equal(t, before.Search, after.Search)
	})
}
