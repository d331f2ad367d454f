package runc

import (
	"strings"

	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
)

// compatibleVersionPrefix matches the runc versions whose state.json the linked libcontainer is tested with.
const compatibleVersionPrefix = "1.5."

// loadInProcess loads a container from runc's root into the linked libcontainer. It returns nil if every operation on
// the container must go through the runc binary.
func loadInProcess(root string, inst *backends.Instance) *libcontainer.Container {
	// A wrapper script may keep its state anywhere.
	if !strings.HasPrefix(inst.ProgramVersion, compatibleVersionPrefix) || !oci.IsELF(inst.Program) {
		return nil
	}
	c, err := libcontainer.Load(root, inst.ID)
	if err != nil {
		return nil
	}

	// libcontainer waits for a hook itself, and the shim's reaper would take the exit status first.
	hooks := c.Config().Hooks
	if len(hooks[configs.Poststart]) > 0 || len(hooks[configs.Poststop]) > 0 {
		return nil
	}
	return c
}

// destroyInProcess removes a stopped container without running the runc binary, and reports whether it could.
func destroyInProcess(root string, inst *backends.Instance) bool {
	c := loadInProcess(root, inst)
	if c == nil {
		return false
	}
	status, err := c.Status()
	if err != nil || status != libcontainer.Stopped {
		return false
	}
	return c.Destroy() == nil
}
