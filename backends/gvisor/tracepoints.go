package gvisor

import (
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// traceConfig is the file that runsc reads as --pod-init-config. It describes one seccheck session.
type traceConfig struct {
	Session struct {
		Name   string       `json:"name"`
		Points []tracePoint `json:"points"`
		Sinks  []traceSink  `json:"sinks"`
	} `json:"trace_session"`
}

// tracePoint is a place in gVisor's kernel that sends a message, with the fields that the message is to have.
type tracePoint struct {
	Name     string   `json:"name"`
	Optional []string `json:"optional_fields,omitempty"`
	Context  []string `json:"context_fields"`
}

// traceSink is where a session's messages go.
type traceSink struct {
	Name   string           `json:"name"`
	Config remoteSinkConfig `json:"config"`
}

type remoteSinkConfig struct {
	Endpoint   string `json:"endpoint"`
	Retries    int    `json:"retries"`
	BackoffMax string `json:"backoff_max"`
}

// writeTraceConfig writes the configuration of a session that sends the monitor's events to socket.
func writeTraceConfig(path, socket string, monitor *policy.Monitor) error {
	var config traceConfig
	config.Session.Name = "Default"
	config.Session.Points = tracePoints(monitor)
	config.Session.Sinks = []traceSink{{
		Name: "remote",
		// With this many retries the sandbox waits for room in the socket, so that a busy shim loses no event.
		Config: remoteSinkConfig{Endpoint: socket, Retries: 1_000_000, BackoffMax: "5ms"},
	}}

	data, err := json.Marshal(config)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// safeContext lists the context fields that hold no text which the workload chooses.
var safeContext = []string{
	"container_id", "thread_id", "group_id", "thread_group_start_time", "parent_thread_group_id", "credentials",
}

// detailedPoint returns a point whose message has the call's paths and the working directory.
func detailedPoint(name string, optional ...string) tracePoint {
	return tracePoint{Name: name, Optional: optional, Context: slices.Concat(safeContext, []string{"cwd"})}
}

// rawPoint returns the point at the exit of a system call. Apart from extraContext, its message has only numbers.
func rawPoint(number int, extraContext ...string) tracePoint {
	return tracePoint{Name: fmt.Sprintf("syscall/sysno/%d/exit", number), Context: slices.Concat(safeContext, extraContext)}
}

// tracePoints returns the points that the monitor's events need.
//
// The sink drops a message that is larger than its socket's buffer. It also drops one with a string that is not UTF-8,
// and does not even count that. So each detailed point, which has the workload's text, is followed by a raw point,
// which always arrives. A raw point without its detailed one tells the decoder of an event that could not be read.
func tracePoints(monitor *policy.Monitor) []tracePoint {
	var points []tracePoint
	if monitor.Needs(policy.EventExec) {
		points = append(points,
			detailedPoint("sentry/execve"),
			// These have the same text as sentry/execve, so they are dropped whenever it is. They are needed because a
			// call's raw point comes before the program is opened, and so before sentry/execve.
			detailedPoint("syscall/execve/enter", "envv"),
			detailedPoint("syscall/execveat/enter", "envv", "fd_path"),
			// Under glibc, musl and Go, a program makes one of these calls as it starts. They give its name if its exec
			// could not be read.
			rawPoint(unix.SYS_SET_TID_ADDRESS, "process_name"),
			rawPoint(unix.SYS_SCHED_GETAFFINITY, "process_name"),
		)
	}
	if monitor.Needs(policy.EventExec) || monitor.Needs(policy.EventWrite) {
		points = append(points, rawPoint(unix.SYS_EXECVE), rawPoint(unix.SYS_EXECVEAT))
	}
	if monitor.Needs(policy.EventConnect) {
		points = append(points, tracePoint{Name: "syscall/connect/enter", Context: safeContext})
	}
	if monitor.Needs(policy.EventWrite) {
		points = append(points, writePoints()...)
	}
	return points
}

// writePoints returns the points that show which files are opened for writing.
func writePoints() []tracePoint {
	points := []tracePoint{
		detailedPoint("syscall/openat/enter", "fd_path"),
		// An open has only the path as the workload wrote it. The resolved path comes with the close.
		{Name: "syscall/close/enter", Optional: []string{"fd_path"}, Context: safeContext},
		rawPoint(unix.SYS_OPENAT),
		rawPoint(unix.SYS_DUP3),
		rawPoint(unix.SYS_CLOSE_RANGE),
	}
	if runtime.GOARCH == "amd64" {
		points = append(points,
			detailedPoint("syscall/open/enter"),
			detailedPoint("syscall/creat/enter"),
			rawPoint(syscallarg.SysOpen),
			rawPoint(syscallarg.SysCreat),
			rawPoint(syscallarg.SysDup2),
		)
	}
	return points
}
