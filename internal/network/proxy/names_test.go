package proxy

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnAddressInUseOutlastsAFloodOfOthers(t *testing.T) {
	names := newNameTable()
	used, unused := netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("203.0.113.2")
	names.record("site.test", []netip.Addr{used, unused})

	address := netip.MustParseAddr("11.0.0.0")
	for i := range 2 * maxResolutions {
		address = address.Next()
		names.record(fmt.Sprint(i, ".wild.test"), []netip.Addr{address})
		if i%1000 == 0 {
			assert.Equal(t, []string{"site.test"}, names.namesOf(used))
		}
	}
	assert.Empty(t, names.namesOf(unused))
	assert.Len(t, names.byAddress, maxResolutions)
}

func TestAnAddressKeepsItsLatestNames(t *testing.T) {
	names := newNameTable()
	address := addresses("203.0.113.1")
	for i := range 100 {
		assert.True(t, names.record(fmt.Sprint("n", i), address))
	}
	assert.False(t, names.record("n99", address))
	assert.True(t, names.record("n90", address))

	assert.Len(t, names.namesOf(address[0]), maxNamesPerAddress)
	assert.Equal(t, []string{"n90", "n99", "n98"}, names.namesOf(address[0])[:3])
	assert.Equal(t, maxNamesPerAddress, names.recent.Len())
}
