package egress

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestIsPublic(t *testing.T) {
	public := addresses("203.0.113.1", "172.32.0.1", "100.128.0.1", "2001:db8::1", "64:ff9b::203.0.113.1")
	nonPublic := addresses(
		// Cloud metadata services.
		"169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254",
		// Special and private ranges.
		"0.0.0.0", "127.1.1.1", "172.31.0.1", "255.255.255.255", "::1", "fe80::1", "ff02::1",
		// The sandbox's own subnet.
		"198.51.100.200",
		// IPv6 forms of IPv4 addresses that are not public.
		"::ffff:10.0.0.1", "64:ff9b::169.254.169.254", "64:ff9b::198.51.100.1", "2002:a00:1::",
	)

	egress := newTestPolicy()
	for _, address := range public {
		assert.True(t, egress.isPublic(address), address)
	}
	for _, address := range nonPublic {
		assert.False(t, egress.isPublic(address), address)
	}
}

func TestWildcardCoversOnlySubdomains(t *testing.T) {
	egress := newTestPolicy()
	for _, name := range []string{"site.test", "a.wild.test", "a.b.wild.test"} {
		assert.True(t, egress.allowsName(name, 443), name)
	}
	for _, name := range []string{"wild.test", "notwild.test", "a.site.test", "site.test.other.test", `a\.wild.test`, ""} {
		assert.False(t, egress.allowsName(name, 443), name)
	}
	assert.False(t, egress.allowsName("site.test", 80))
}
