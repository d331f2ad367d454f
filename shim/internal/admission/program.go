package admission

import (
	"errors"
	"fmt"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// describeProgram describes a host program that a spec names as a hook or a logger.
func describeProgram(path string) (policy.Program, error) {
	program, err := openProgram(path)
	if err != nil {
		return policy.Program{}, err
	}
	defer program.Close()

	info, err := program.Stat()
	if err != nil {
		return policy.Program{}, err
	}
	resolved, err := program.Path()
	return policy.Program{Path: resolved, RootOnly: CheckOwner(path, info) == nil}, err
}

// openProgram follows no magic link in /proc, because one could lead to a container's /usr/bin and pass it off as the
// host's. The exception is /proc/PID/exe of a host process: Docker names itself that way, even after an upgrade.
func openProgram(path string) (*mounts.Source, error) {
	var pid int
	_, err := fmt.Sscanf(path, "/proc/%d/exe", &pid)
	if err != nil || path != fmt.Sprintf("/proc/%d/exe", pid) {
		return mounts.Open(path, false)
	}

	hostPIDs, err := mounts.OpenNamespace("/proc/self/ns/pid")
	if err != nil {
		return nil, err
	}
	defer hostPIDs.Close()
	if !hostPIDs.Holds(pid, "pid") {
		return nil, errors.New("it is not a process of the host")
	}
	return mounts.OpenProcessProgram(pid)
}
