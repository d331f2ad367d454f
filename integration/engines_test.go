package integration

import (
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This file has what holds for wasm, v8 and component alike.

// onEachEngine runs a test with a program that takes the steps read=PATH and write=PATH.
func onEachEngine(t *testing.T, settings string, test func(t *testing.T, h *host, steps func(...string) oci.SpecOpts)) {
	notUnderEmulation(t, sameOnEveryHost)
	t.Run("wasm", func(t *testing.T) {
		test(t, wasmHost(t, sharedDaemon(t), "default").withProfile("wasm", settings), moduleArgs)
	})
	t.Run("v8", func(t *testing.T) { test(t, v8Host(t, settings), scriptArgs) })
	t.Run("component", func(t *testing.T) {
		test(t, componentHost(t, sharedDaemon(t), "default", settings), moduleArgs)
	})
}

func TestAnEnginesWritesReachTheSnapshotUnlessEphemeral(t *testing.T) {
	for rootfs, failedReads := range map[string]int{"persistent": 1, "ephemeral": 2} {
		t.Run(rootfs, func(t *testing.T) {
			onEachEngine(t, "rootfs = '"+rootfs+"'", func(t *testing.T, h *host, steps func(...string) oci.SpecOpts) {
				c := h.newContainer(newID(), "", steps("read=/mark", "write=/mark"))
				c.start(nil).finish()
				bothRuns := c.start(nil).finish().stdout
				assert.Equal(t, failedReads, strings.Count(bothRuns, "failed"), bothRuns)
			})
		})
	}
}

func TestAnEnginesProgramCanBeDenied(t *testing.T) {
	const rules = `monitor.rules = [
		{ name = "no tool", event = "exec", program = "/tool.wasm", action = "deny" },
		{ name = "no script", event = "exec", program = "` + scriptPath + `", action = "deny" },
	]`
	onEachEngine(t, rules, func(t *testing.T, h *host, steps func(...string) oci.SpecOpts) {
		c := h.newContainer(newID(), "", steps("write=/mark"))
		assert.ErrorContains(t, c.create(nil), "permission denied, by a rule in monitor.rules")
	})
}

func TestAnEngineGetsItsCgroupV2FilesOrIsRefused(t *testing.T) {
	h := v8Host(t, "")
	id := newID()
	c := h.newContainer(id, "", scriptArgs(), editSpec(func(s *specs.Spec) {
		s.Linux.Resources.Unified = map[string]string{"memory.high": "268435456"}
	}))
	if !cgroupV2() {
		assert.ErrorContains(t, c.create(nil), "cannot use unified on cgroup v1")
		return
	}
	require.NoError(t, c.create(nil))
	assert.Equal(t, "268435456\n", readFile(cgroupDirs(id)[0]+"/memory.high"))
}

func TestDoctorFailsForTheLinuxBackendBehindAnEngine(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("v8", "[backends.gvisor]\npath = '/absent/runsc'")
	h.editPolicy(`["v8"]`, `["v8", "gvisor"]`)
	got := bulkhead("doctor", "--policy", h.policy, "--containerd-address", h.socket())
	assert.Equal(t, 1, got.code)
	assert.Regexp(t, "ok +backend v8", got.stdout)
	assert.Regexp(t, "problem +backend gvisor", got.stdout)
}
