package external

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

const (
	// killTimeout is how long the external shim's processes get to exit after SIGKILL.
	killTimeout      = 5 * time.Second
	killPollInterval = 5 * time.Millisecond
)

// markerEnv returns the environment variable that the external shim and its helpers inherit. Any process can copy it,
// so it is not enough to get a process killed. It only tells a recorded session from a later one that reuses the
// session ID.
func markerEnv(dir sandboxDir) string { return "BULKHEAD_SANDBOX=" + string(dir) }

// recordProcess adds a process to the sandbox's processesDir, for killShim.
func recordProcess(dir sandboxDir, pid int) error {
	process := proc.Identify(pid)
	name := fmt.Sprintf("%d-%d", process.Pid, process.Started)
	return os.WriteFile(filepath.Join(dir.processesDir(), name), nil, 0o600)
}

// recordedProcesses returns what recordProcess stored.
func recordedProcesses(dir sandboxDir) ([]proc.Identity, error) {
	entries, err := os.ReadDir(dir.processesDir())

	var recorded []proc.Identity
	for _, entry := range entries {
		var process proc.Identity
		if _, err := fmt.Sscanf(entry.Name(), "%d-%d", &process.Pid, &process.Started); err != nil {
			continue
		}
		recorded = append(recorded, process)
	}
	return recorded, err
}

// killShim kills the external shim and its helpers, each through a pidfd, and waits until they are gone. That can take
// seconds, so the caller must hold no lock.
func killShim(dir sandboxDir) error {
	deadline := time.Now().Add(killTimeout)
	var dying []proc.Identity
	for {
		// The search is repeated because a process may have forked since the last one.
		for _, process := range findShimProcesses(dir) {
			process.End(unix.SIGKILL, 0)
			if !slices.Contains(dying, process) {
				dying = append(dying, process)
			}
		}
		if len(dying) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("process %d of the other shim is still there %s after SIGKILL", dying[0].Pid, killTimeout)
		}

		dying = slices.DeleteFunc(dying, func(process proc.Identity) bool { return !process.Alive() })
		time.Sleep(killPollInterval)
	}
}

// findShimProcesses returns the recorded processes that are alive, and the marked processes in their sessions.
func findShimProcesses(dir sandboxDir) []proc.Identity {
	if _, err := os.Stat(string(dir)); err != nil {
		return nil // No shim was started.
	}

	recorded, err := recordedProcesses(dir)
	if os.IsNotExist(err) {
		// An earlier release started the shim, and recorded nothing. The mount namespace then keeps out a workload that
		// has copied the marker, since none runs in the host's.
		return findProcesses(func(pid int) bool { return inOwnMountNamespace(pid) && hasMarker(pid, dir) })
	}

	var alive []proc.Identity
	var sessions []int
	for _, process := range recorded {
		sessions = append(sessions, process.Pid)
		if process.Alive() {
			alive = append(alive, process)
		}
	}
	inSessions := findProcesses(func(pid int) bool {
		session, err := unix.Getsid(pid)
		return err == nil && slices.Contains(sessions, session) && hasMarker(pid, dir)
	})
	return append(alive, inSessions...)
}

// findProcesses returns the processes in /proc that match.
func findProcesses(matches func(pid int) bool) []proc.Identity {
	var found []proc.Identity
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || !matches(pid) {
			continue
		}

		// The process must still match once it is identified, in case its PID was reused in between.
		process := proc.Identify(pid)
		if matches(pid) {
			found = append(found, process)
		}
	}
	return found
}

func hasMarker(pid int, dir sandboxDir) bool {
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	return bytes.Contains(environment, []byte(markerEnv(dir)+"\x00"))
}

func inOwnMountNamespace(pid int) bool {
	own, ownErr := os.Readlink("/proc/self/ns/mnt")
	other, otherErr := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	return ownErr == nil && otherErr == nil && own == other
}
