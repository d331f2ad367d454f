package integration

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parentOf(pid int) int {
	_, rest, _ := strings.Cut(read(fmt.Sprintf("/proc/%d/status", pid)), "\nPPid:\t")
	text, _, _ := strings.Cut(rest, "\n")
	parent, _ := strconv.Atoi(text)
	return parent
}

func TestAnotherShimsCrashIsAnExitThatLeavesNothing(t *testing.T) {
	needBackend(t, "external")
	n := newNode(t, sharedDaemon(t), "default").withProfile("external", "")
	b := n.serve()
	other := parentOf(int(b.Pid()))
	require.Contains(t, read(fmt.Sprintf("/proc/%d/cmdline", other)), "containerd-shim-runc-v2")
	require.NoError(t, syscall.Kill(other, syscall.SIGKILL))
	assert.Equal(t, 137, b.wait())
	assert.Empty(t, read(fmt.Sprintf("/proc/%d/cmdline", b.Pid())), "the workload ended before its exit was told")
	assert.Equal(t, "the backend's shim was lost", n.exitRecord(b.ID()).Reason)
}

func TestWhatCannotBeEnforcedThroughAnotherShimRulesItOut(t *testing.T) {
	needBackend(t, "external")
	n := newNode(t, sharedDaemon(t), "default")
	for setting, reason := range map[string]string{
		"network.egress = 'public'":   "it cannot enforce egress public",
		"monitor.events = ['exec']":   "it cannot report exec events",
		"limits.disk = '1GiB'":        "it cannot enforce limits.disk",
		"traits = ['regulated-data']": "needs vm isolation",
	} {
		assert.Contains(t, n.withProfile("external", setting).refusal("backend.none"), reason)
	}
	for shim, reason := range map[string]string{runtimeName: "is bulkhead itself", "io.containerd.absent.v2": "containerd-shim-absent-v2 is not on"} {
		assert.Contains(t, n.withProfile("other", "[backends.other]\nisolation = 'vm'\nshim = '"+shim+"'").refusal("backend.none"), reason)
	}
}

func TestDoctorTriesAModuleAndAnotherShim(t *testing.T) {
	needBackend(t, "external")
	n := newNode(t, sharedDaemon(t), "default").withProfile("external", "")
	write(t, n.policy, strings.Replace(read(n.policy), `["external"]`, `["external", "wasm"]`, 1))
	got := command(nil, "bulkhead", "doctor", "--policy", n.policy, "--containerd-config", filepath.Join(n.dir, "config.toml"))
	assert.Regexp(t, `ok +backend external: \S+containerd-shim-runc-v2 ran a container`, got.stdout)
	assert.Regexp(t, `ok +backend wasm: \S+bulkhead-wasm ran a container`, got.stdout)
}

func TestAnotherShimIsKilledByWhatItIsAndNotByItsEnvironment(t *testing.T) {
	needBackend(t, "external")
	n := newNode(t, sharedDaemon(t), "default").withProfile("external", "")
	for name, end := range map[string]func(*box){"deleted": (*box).remove, "bulkhead's shim lost": (*box).killShim} {
		b := n.serve()
		other := parentOf(int(b.Pid()))
		environment := strings.Split(read(fmt.Sprintf("/proc/%d/environ", other)), "\x00")
		copied := slices.DeleteFunc(environment, func(entry string) bool { return !strings.HasPrefix(entry, "BULKHEAD_SANDBOX=") })
		require.Len(t, copied, 1)
		neighbour := n.serve(oci.WithEnv(copied))
		if name != "deleted" {
			require.NoError(t, syscall.Kill(other, syscall.SIGSTOP)) // so that only SIGKILL ends it
		}
		end(b)
		eventually(t, "the other shim to go", func() bool { return read(fmt.Sprintf("/proc/%d/cmdline", other)) == "" })
		assert.Equal(t, result{stdout: "still here\n"}, neighbour.exec("echo still here"), name)
	}
}
