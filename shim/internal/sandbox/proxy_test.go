package sandbox_test

import (
	"context"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

const limitedAndFiltered = filtered + "\nlimits = { memory = \"64MiB\", cpus = 0.5, pids = 100 }"

func TestTheProxyIsRecordedAndChargedBeforeAnyProcessRuns(t *testing.T) {
	withManager(t, limitedAndFiltered, func(t *testing.T, f *fixture) {
		request := f.Request("app")
		f.Backend.Intercept("Start", func(context.Context) error {
			stored, err := f.Store.Load(request.GetBundle())
			require.NoError(t, err)
			assert.Equal(t, f.Host.Gateways()[0].Proxy(), stored.Proxy)
			assert.NotZero(t, stored.ProxyCgroup)
			assert.Equal(t, limits.Limits{Memory: 64 << 20, CPUQuota: 50_000, CPUPeriod: 100_000}, f.Host.ProxyLimits("app"))
			return nil
		})
		f.start(f.createFrom(request))
		assert.EqualValues(t, 64<<20, f.Host.Gateways()[0].Config.MemoryLimit)
	})
}

func TestNothingRunsIfTheProxyCannotBeCharged(t *testing.T) {
	for _, step := range []string{"ChargeProxy", "LimitProxy"} {
		withManager(t, filtered, func(t *testing.T, f *fixture) {
			request := f.Request("app")
			c := f.createFrom(request)
			f.Host.Fail(step, errInjected)

			require.ErrorIs(t, c.Start(t.Context()), errInjected)
			assert.NotContains(t, f.Backend.Calls(), "Start app")

			assert.Equal(t, map[string]string{"app": "start failed"}, f.exitReasons())
			require.NoError(t, c.Destroy(t.Context()))
			f.AssertNothingLeft(request)
		})
	}
}

func TestTheProxysLimitsFollowAnUpdate(t *testing.T) {
	withManager(t, limitedAndFiltered, func(t *testing.T, f *fixture) {
		c := f.run("app")
		update := `{"memory": {"limit": 50000000, "swap": 50000000}, "cpu": {"quota": 10000, "period": 100000}}`
		require.NoError(t, c.Update(t.Context(), []byte(update)))
		assert.Equal(t, limits.Limits{Memory: 50_000_000, CPUQuota: 10_000, CPUPeriod: 100_000}, f.Host.ProxyLimits("app"))
	})
}

func TestAPodsProxyHasTheProfilesCPULimitAndNotThePauseContainers(t *testing.T) {
	withManager(t, limitedAndFiltered, func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod), func(spec *specs.Spec) {
			spec.Linux.Resources = &specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: new(int64(1000))}}
		})
		assert.EqualValues(t, 50_000, f.Host.ProxyLimits(pod).CPUQuota)
	})
}

func TestTheProxyIsGoneBeforeTheBackendRemovesItsCgroup(t *testing.T) {
	withManager(t, filtered, func(t *testing.T, f *fixture) {
		request := f.Request("app")
		c := f.start(f.createFrom(request))
		f.exit("app")

		f.Backend.Intercept("Destroy", func(context.Context) error {
			assert.NotContains(t, f.Host.Leftovers(), "a proxy")
			assert.NotContains(t, f.Host.Leftovers(), "a proxy's cgroup")
			assert.False(t, f.Host.Gateways()[0].HasExited())
			return nil
		})
		require.NoError(t, c.Destroy(t.Context()))
		f.AssertNothingLeft(request)
	})
}
