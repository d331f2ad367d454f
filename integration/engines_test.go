package integration

import (
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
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
