package state

import (
	"os"
	"time"

	"github.com/opencontainers/runc/libcontainer/system"
)

// Process names a process in a way that a reused PID does not match.
type Process struct {
	Pid int `json:"pid"`
	// Started is in clock ticks since boot.
	Started uint64 `json:"started"`
}

// Self returns this process.
func Self() Process {
	stat, _ := system.Stat(os.Getpid())
	return Process{Pid: os.Getpid(), Started: stat.StartTime}
}

// Alive reports whether the process still runs.
func (p Process) Alive() bool {
	stat, err := system.Stat(p.Pid)
	return err == nil && stat.StartTime == p.Started && stat.State != system.Zombie && stat.State != system.Dead
}

// Kill ends the process if it still runs, and waits a moment for it to go.
func (p Process) Kill() {
	// The handle is taken first, so it is the process that Alive looks at.
	handle, err := os.FindProcess(p.Pid)
	if err != nil || !p.Alive() || handle.Kill() != nil {
		return
	}
	for deadline := time.Now().Add(time.Second); p.Alive() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}
