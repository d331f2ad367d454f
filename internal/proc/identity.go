// Package proc identifies and signals host processes in a way that is safe against PID reuse.
package proc

import (
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/opencontainers/runc/libcontainer/system"
	"golang.org/x/sys/unix"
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

// KillGroup ends what is left of the group that a dead process led, which was in
// the given session. That tells it from a later group with the same number.
func (p Identity) KillGroup(session int, spare Identity) {
	if now := Identify(p.Pid); p.Pid == 0 || now.Started != 0 && now != p {
		return
	}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == spare.Pid || pid == os.Getpid() {
			continue
		}
		if !p.leads(pid, session) {
			continue
		}
		// It is asked again once it is identified, in case the PID changed hands.
		if member := Identify(pid); member.Started >= p.Started && p.leads(pid, session) {
			member.Kill()
		}
	}
}

func (p Identity) leads(pid, session int) bool {
	group, _ := unix.Getpgid(pid)
	in, err := unix.Getsid(pid)
	return err == nil && group == p.Pid && in == session
}
