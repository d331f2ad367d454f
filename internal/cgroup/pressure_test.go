package cgroup

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestThrashingNeedsMajorFaultsAndExhaustedMemory(t *testing.T) {
	const mib = 1 << 20
	for name, test := range map[string]struct {
		Pressure // Its fields are the limit, the use, the cache and the faults.
		want     bool
	}{
		"a busy process at its limit":   {Pressure{128 * mib, 128 * mib, mib, 100}, true},
		"an idle process at its limit":  {Pressure{128 * mib, 128 * mib, mib, 1}, false},
		"reading a large mapped file":   {Pressure{128 * mib, 128 * mib, 20 * mib, 100}, false},
		"the same, under a small limit": {Pressure{8 * mib, 8 * mib, mib, 100}, false},
		"room to spare":                 {Pressure{128 * mib, 100 * mib, 0, 100}, false},
		"no limit":                      {Pressure{math.MaxUint64, 128 * mib, 0, 100}, false},
		"an unreadable limit":           {Pressure{0, 128 * mib, 0, 100}, false},
	} {
		earlier := test.Pressure
		earlier.Faults = 0
		assert.Equal(t, test.want, test.ThrashedSince(earlier), name)
	}
}
