package proxy

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAddressStaysInTheAllowSetForItsTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set := fakeAllowSet{}
		names := newResolvedNames(newTestPolicy(), set)
		expireAfter := func(d time.Duration) {
			time.Sleep(d)
			require.NoError(t, names.expire(time.Now()))
		}

		// Neither a private address nor a name that is not allowed adds anything.
		require.NoError(t, names.record("site.test", addresses("203.0.113.1", "203.0.113.2", "10.0.0.1"), time.Minute))
		require.NoError(t, names.record("other.test", addresses("203.0.113.3"), time.Minute))
		expireAfter(time.Minute)
		assert.Equal(t, "[203.0.113.1:443 203.0.113.2:443]", set.String())

		// A later answer extends an address's time, and one with a shorter TTL does not reduce it.
		require.NoError(t, names.record("site.test", addresses("203.0.113.2"), time.Minute))
		require.NoError(t, names.record("site.test", addresses("203.0.113.2"), 0))
		expireAfter(ttlGrace + time.Second)
		assert.Equal(t, "[203.0.113.2:443]", set.String())

		expireAfter(time.Minute)
		assert.Empty(t, set)
	})
}
