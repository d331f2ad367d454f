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
	_, rest, _ := strings.Cut(readFile(fmt.Sprintf("/proc/%d/status", pid)), "\nPPid:\t")
	text, _, _ := strings.Cut(rest, "\n")
	parent, _ := strconv.Atoi(text)
	return parent
}

func TestAnExternalShimsCrashIsAnExitThatLeavesNothing(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	needBackend(t, "external")
	h := newHost(t, sharedDaemon(t), "default").withProfile("external", "")
	c := h.startIdle()
	other := parentOf(int(c.Pid()))
	require.Contains(t, readFile(fmt.Sprintf("/proc/%d/cmdline", other)), "containerd-shim-runc-v2")
	require.NoError(t, syscall.Kill(other, syscall.SIGKILL))
	assert.Equal(t, 137, c.wait())
	assert.Empty(t, readFile(fmt.Sprintf("/proc/%d/cmdline", c.Pid())), "the workload ended before its exit was told")
	assert.Equal(t, "the backend's shim was lost", h.exitRecord(c.ID()).Reason)
}

func TestAnExternalShimIsNotChosenForWhatItCannotEnforce(t *testing.T) {
	notUnderEmulation(t, reachesNoBackend)
	needBackend(t, "external")
	h := newHost(t, sharedDaemon(t), "default")
	for setting, reason := range map[string]string{
		"network.egress = 'public'":   "it cannot enforce egress public",
		"monitor.events = ['exec']":   "it cannot report exec events",
		"limits.disk = '1GiB'":        "it cannot enforce limits.disk",
		"traits = ['regulated-data']": "needs vm isolation",
	} {
		assert.Contains(t, h.withProfile("external", setting).requireCreateRefused("backend.none"), reason)
	}
	for shim, reason := range map[string]string{
		runtimeName:               "is bulkhead itself",
		"io.containerd.absent.v2": "containerd-shim-absent-v2 is not on",
	} {
		h.withProfile("other", "[backends.other]\nisolation = 'vm'\nshim = '"+shim+"'")
		assert.Contains(t, h.requireCreateRefused("backend.none"), reason)
	}
}

func TestDoctorTriesWasmAndAnExternalShim(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "external")
	h := newHost(t, sharedDaemon(t), "default").withProfile("external", "")
	writeFile(t, h.policy, strings.Replace(readFile(h.policy), `["external"]`, `["external", "wasm"]`, 1))
	got := bulkhead("doctor", "--policy", h.policy, "--containerd-config", filepath.Join(h.dir, "config.toml"))
	assert.Regexp(t, `ok +backend external: \S+containerd-shim-runc-v2 ran a container`, got.stdout)
	assert.Regexp(t, `ok +backend wasm: \S+bulkhead-wasm ran a container`, got.stdout)
}

func TestKillingAnExternalShimSparesAProcessThatCopiedItsEnvironment(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	needBackend(t, "external")
	h := newHost(t, sharedDaemon(t), "default").withProfile("external", "")
	for name, end := range map[string]func(*container){
		"deleted":              (*container).remove,
		"bulkhead's shim lost": (*container).killShim,
	} {
		c := h.startIdle()
		other := parentOf(int(c.Pid()))
		environment := strings.Split(readFile(fmt.Sprintf("/proc/%d/environ", other)), "\x00")
		copied := slices.DeleteFunc(environment, func(entry string) bool {
			return !strings.HasPrefix(entry, "BULKHEAD_SANDBOX=")
		})
		require.Len(t, copied, 1)
		neighbour := h.startIdle(oci.WithEnv(copied))
		if name != "deleted" {
			require.NoError(t, syscall.Kill(other, syscall.SIGSTOP)) // Now only SIGKILL ends it.
		}
		end(c)
		eventually(t, "the other shim to go", func() bool { return readFile(fmt.Sprintf("/proc/%d/cmdline", other)) == "" })
		assert.Equal(t, result{stdout: "still here\n"}, neighbour.exec("echo still here"), name)
	}
}
