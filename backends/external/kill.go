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

// killTimeout is how long the other shim's processes get to go after SIGKILL.
const killTimeout = 5 * time.Second

// processesDir has an empty file named PID-STARTED for the other shim, and for each run of its start action.
// Each run leads a session, which the shim and its helpers inherit, and which no other process can join.
func processesDir(dir string) string { return dir + "/processes" }

// marker is in the environment of the other shim and of its helpers. Anyone can copy it, so it is not enough
// to get a process killed: it tells a recorded session from a later one that has been given the same number.
func marker(dir string) string { return "BULKHEAD_SANDBOX=" + dir }

func recordProcess(dir string, pid int) error {
	process := proc.Identify(pid)
	return os.WriteFile(filepath.Join(processesDir(dir), fmt.Sprint(process.Pid, "-", process.Started)), nil, 0o600)
}

// killShim kills the other shim and its helpers, each through a pidfd. The caller must hold no lock.
func killShim(dir string) error {
	var dying []proc.Identity
	for deadline := time.Now().Add(killTimeout); ; time.Sleep(5 * time.Millisecond) {
		// A process may have forked since the last look.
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
	}
}

func findShimProcesses(dir string) (found []proc.Identity) {
	if _, err := os.Stat(dir); err != nil {
		return nil // no shim was started
	}
	records, err := os.ReadDir(processesDir(dir))
	unrecorded := os.IsNotExist(err)
	var sessions []int
	for _, record := range records {
		var process proc.Identity
		if _, err := fmt.Sscanf(record.Name(), "%d-%d", &process.Pid, &process.Started); err != nil {
			continue
		}
		sessions = append(sessions, process.Pid)
		if process.Alive() {
			found = append(found, process)
		}
	}
	belongs := func(pid int) bool {
		if unrecorded {
			// An earlier release started the shim. No workload is in the host's mount namespace.
			return inOwnMountNamespace(pid) && hasMarker(pid, dir)
		}
		session, err := unix.Getsid(pid)
		return err == nil && slices.Contains(sessions, session) && hasMarker(pid, dir)
	}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || !belongs(pid) {
			continue
		}
		// It is asked again once it is identified, in case the PID has changed hands.
		if process := proc.Identify(pid); belongs(pid) {
			found = append(found, process)
		}
	}
	return found
}

func hasMarker(pid int, dir string) bool {
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	return bytes.Contains(environment, []byte(marker(dir)+"\x00"))
}

func inOwnMountNamespace(pid int) bool {
	own, ownErr := os.Readlink("/proc/self/ns/mnt")
	other, otherErr := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	return ownErr == nil && otherErr == nil && own == other
}
