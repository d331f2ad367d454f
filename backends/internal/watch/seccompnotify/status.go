package seccompnotify

import (
	"bytes"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func procDir(pid int) string { return "/proc/" + strconv.Itoa(pid) }

// status is what an event needs of /proc/PID/status. A field that could not be read is zero.
type status struct {
	// innerPid is the PID as the container sees it.
	innerPid int
	// inPidNamespace is true if the process is in a PID namespace below the shim's.
	inPidNamespace bool
	hostParentPid  int
	uid            uint32
}

func readStatus(procDir string) status {
	// This runs twice for each event, so it avoids the extra system calls of os.ReadFile.
	fd, err := unix.Open(procDir+"/status", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return status{}
	}
	defer unix.Close(fd)

	var buf [2048]byte
	n, _ := unix.Read(fd, buf[:])
	return parseStatus(buf[:max(n, 0)])
}

func parseStatus(text []byte) status {
	var s status
	if values := statusValues(text, "PPid"); len(values) > 0 {
		s.hostParentPid, _ = strconv.Atoi(values[0])
	}
	if values := statusValues(text, "Uid"); len(values) > 0 {
		uid, _ := strconv.ParseUint(values[0], 10, 32)
		s.uid = uint32(uid)
	}

	// NStgid has the PID in each nested namespace, starting with the shim's own.
	pids := statusValues(text, "NStgid")
	s.inPidNamespace = len(pids) > 1
	if s.inPidNamespace {
		pids = pids[1:]
	}
	if len(pids) > 0 {
		s.innerPid, _ = strconv.Atoi(pids[0])
	}
	return s
}

// statusValues returns the values on the line for key.
func statusValues(text []byte, key string) []string {
	_, rest, _ := bytes.Cut(text, []byte("\n"+key+":"))
	line, _, _ := bytes.Cut(rest, []byte("\n"))
	return strings.Fields(string(line))
}
