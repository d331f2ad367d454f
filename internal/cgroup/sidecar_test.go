package cgroup

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

func TestASeparateSidecarIsBesideItsContainer(t *testing.T) {
	group := &Group{paths: map[string]string{"": "/kubepods/pod1/app", "memory": "/kubepods/pod1/app"}}
	process := proc.Identity{Pid: 7, Started: 99}

	for wantPath, inst := range map[string]backends.Instance{
		"/kubepods/pod1/bulkhead-proxy-7-99":        {ID: "app", CgroupsPath: "/kubepods/pod1/app"},
		"/kubepods.slice/bulkhead-proxy-7-99.scope": {CgroupsPath: "kubepods.slice:cri:app", SystemdCgroup: true},
		"/system.slice/bulkhead-proxy-7-99.scope":   {ID: "app", SystemdCgroup: true},
	} {
		s := group.separateSidecar(&inst, process)
		path, owned := ownedPath(s.Path, s.Name, s.Systemd)
		assert.Equal(t, wantPath, path)
		assert.True(t, owned, "Remove would leave %s", path)
	}
}

func TestASeparateSidecarHasAMinimumOfMemoryAndNoPidsLimit(t *testing.T) {
	assert.Equal(t, limits.Limits{Memory: 32 << 20, MemoryAndSwap: 32 << 20, CPUQuota: 1000},
		sidecarLimits(limits.Limits{Memory: 8 << 20, CPUQuota: 1000, Pids: 5}))
	assert.Equal(t, limits.Limits{Memory: -1, MemoryAndSwap: -1}, sidecarLimits(limits.Limits{Memory: -1}))
	assert.Zero(t, sidecarLimits(limits.Limits{}))
}

func startSleeper(t *testing.T) int {
	sleeper := exec.CommandContext(t.Context(), "sleep", "1000")
	require.NoError(t, sleeper.Start())
	t.Cleanup(func() { _ = sleeper.Wait() })
	return sleeper.Process.Pid
}

func TestASidecarIsLimitedAndRemoved(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can create cgroups")
	}
	for _, separate := range []bool{false, true} {
		t.Run(fmt.Sprint("separate=", separate), func(t *testing.T) {
			id := fmt.Sprint("bulkhead-unit-test-", os.Getpid())
			inst := backends.Instance{ID: id, CgroupsPath: "/" + id}
			want := limits.Limits{Memory: 64 << 20, CPUQuota: 50_000, CPUPeriod: 100_000}
			workload, proxy := startSleeper(t), startSleeper(t)

			manager, err := Manager(&inst, &cgroups.Resources{})
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, Purge(inst.CgroupsPath, id, false)) })
			require.NoError(t, Join(manager, workload))
			container, err := Of(workload)
			require.NoError(t, err)
			require.NoError(t, container.SetLimits(&inst, want))

			request := SidecarRequest{Instance: inst, Pid: workload, HostKernel: true, Separate: separate, Limits: want}
			sidecar, memoryLimit, err := PlanSidecar(request)
			require.NoError(t, err)
			assert.Equal(t, want.Memory, memoryLimit)
			require.NoError(t, sidecar.Remove(), "a shim can crash before Join")
			t.Cleanup(func() { assert.NoError(t, sidecar.Remove()) })

			require.NoError(t, sidecar.Join(proxy))
			require.NoError(t, sidecar.SetLimits(proxy, want))
			group, err := Of(proxy)
			require.NoError(t, err)
			require.NoError(t, group.VerifyLimits(want))
			if tcp := "memory.kmem.tcp.limit_in_bytes"; cgroups.PathExists(filepath.Join(group.dir("memory"), tcp)) {
				assert.Equal(t, "33554432", readFile(group.dir("memory"), tcp))
			}
			pids, err := container.Pids()
			require.NoError(t, err)
			assert.Equal(t, []int{workload}, pids)

			proc.Identify(proxy).Kill()
			require.NoError(t, sidecar.Remove())
			assert.NoDirExists(t, group.dir("memory"))
			assert.True(t, proc.Identify(workload).Alive())
		})
	}
}
