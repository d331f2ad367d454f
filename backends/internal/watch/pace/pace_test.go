package pace

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
)

func limitedTo(quota int64) *specs.Spec {
	return &specs.Spec{Linux: &specs.Linux{Resources: &specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: &quota}}}}
}

func TestNoCPULimitMeansNoBudget(t *testing.T) {
	assert.Nil(t, For(limitedTo(-1)))
}

func TestReaderSleepsUntilTheBudgetRefills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget := For(limitedTo(10_000))
		began := time.Now()
		for range 1000 {
			budget.spend(time.Millisecond)
		}
		// One second of CPU time takes 20 s at half of 0.1 CPUs.
		assert.InDelta(t, (20*time.Second - burst).Seconds(), time.Since(began).Seconds(), 0.1)

		budget.Lift()
		began = time.Now()
		budget.spend(time.Minute)
		assert.Zero(t, time.Since(began))
	})
}
