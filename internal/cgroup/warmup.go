package cgroup

import (
	"os"

	"github.com/opencontainers/cgroups"
)

// WarmUpMigration shortens the move into a cgroup that a runtime is about to make.
//
// The first move after a quiet spell waits for an RCU grace period, which takes 10 ms or
// more. Moving the shim to where it already is has that wait pass while the runtime is loading.
func WarmUpMigration() {
	go func() {
		if own, err := Of(os.Getpid()); err == nil {
			_ = cgroups.WriteFile(own.dir("pids"), cgroups.CgroupProcesses, "0")
		}
	}()
}
