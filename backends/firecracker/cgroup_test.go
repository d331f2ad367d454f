package firecracker

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

func TestASandboxsCgroupTakesAndListsItsFileServers(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root may make a cgroup")
	}
	inst := &backends.Instance{ID: fmt.Sprint("bulkhead-test-", os.Getpid())}
	group, err := newHostCgroup(inst, machineSize{memory: 64 << 20}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, group.Destroy()) })
	start := func() int {
		cmd := exec.Command("sleep", "1000")
		require.NoError(t, cmd.Start())
		t.Cleanup(func() {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		})
		return cmd.Process.Pid
	}
	vmm := start()
	fileServer := start()

	require.NoError(t, group.create(vmm))
	require.NoError(t, group.AddPid("", fileServer))
	pids, err := group.GetAllPids()
	require.NoError(t, err)
	assert.ElementsMatch(t, []int{vmm, fileServer}, pids)
}
