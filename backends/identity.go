package backends

import (
	"os"
	"syscall"
	"time"

	"github.com/opencontainers/runc/libcontainer/system"
)

// Identity names a process in a way that a reused PID does not match.
type Identity struct {
	Pid int `json:"pid"`
	// Started is in clock ticks since boot.
	Started uint64 `json:"started"`
}

// Identify returns the Identity of a process that runs now.
func Identify(pid int) Identity {
	stat, _ := system.Stat(pid)
	return Identity{Pid: pid, Started: stat.StartTime}
}

// Alive reports whether the process still runs.
func (p Identity) Alive() bool {
	stat, err := system.Stat(p.Pid)
	return err == nil && stat.StartTime == p.Started && stat.State != system.Zombie && stat.State != system.Dead
}

// Kill ends the process if it still runs, and waits a moment for it to go.
func (p Identity) Kill() { p.End(syscall.SIGKILL, 3*time.Second) }

// End signals the process if it still runs, and waits a while for it to go.
func (p Identity) End(sig syscall.Signal, patience time.Duration) {
	// The handle is taken first, so it is the process that Alive looks at.
	handle, err := os.FindProcess(p.Pid)
	if err != nil {
		return
	}
	defer handle.Release() //nolint:errcheck // It only closes a pidfd.
	if !p.Alive() || handle.Signal(sig) != nil {
		return
	}
	for deadline := time.Now().Add(patience); p.Alive() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}
