package admission

import (
	"cmp"
	"fmt"

	"github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// applyDefaultSeccomp gives the spec Docker's default seccomp profile, if the decision asks for it.
func (t *Result) applyDefaultSeccomp() error {
	if !t.DefaultSeccomp {
		return nil
	}
	// The profile allows the system calls that the container's capabilities are for.
	var process specs.Process
	process.Capabilities = cmp.Or(t.Spec.Process.Capabilities, &specs.LinuxCapabilities{})
	profile, err := seccomp.GetDefaultProfile(&specs.Spec{Process: &process})
	if err != nil {
		return fmt.Errorf("make the default seccomp profile: %w", err)
	}
	t.Spec.Linux.Seccomp = profile
	return nil
}
