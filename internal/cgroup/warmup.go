package cgroup

import (
	"os"

	"github.com/opencontainers/cgroups"
)

// WarmUpMigration speeds up the cgroup migration that a runtime is about to make.
//
// The first migration after idle waits for an RCU grace period, which takes 10 ms or more. Migrating the shim to the
// cgroup that it is already in, in the background, lets that wait pass while the runtime is loading.
func WarmUpMigration() {
	go func() {
		own, err := Of(os.Getpid())
		if err != nil {
			return
		}
		// In cgroup.procs, 0 stands for the writing process.
		_ = cgroups.WriteFile(own.dir("pids"), cgroups.CgroupProcesses, "0")
	}()
}
