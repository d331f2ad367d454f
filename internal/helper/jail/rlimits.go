package jail

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// workloadRlimits are the rlimits that are meaningful for an engine's workload. The others would only constrain the engine.
var workloadRlimits = map[string]int{
	"RLIMIT_NOFILE": unix.RLIMIT_NOFILE,
	"RLIMIT_FSIZE":  unix.RLIMIT_FSIZE,
	"RLIMIT_CPU":    unix.RLIMIT_CPU,
}

// SetRlimits applies those of a spec's rlimits that bound files and CPU time.
func SetRlimits(rlimits []specs.POSIXRlimit) error {
	for _, rlimit := range rlimits {
		resource, ok := workloadRlimits[rlimit.Type]
		if !ok {
			continue
		}
		err := syscall.Setrlimit(resource, &syscall.Rlimit{Cur: rlimit.Soft, Max: rlimit.Hard})
		// A host that is itself a container may not be allowed to raise a limit. The lower limit then stands.
		if err != nil && !errors.Is(err, unix.EPERM) {
			return fmt.Errorf("set %s: %w", rlimit.Type, err)
		}
	}
	return nil
}
