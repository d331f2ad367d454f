// Package audit owns the audit log: its records, how many shims append to one
// file, and how it is read back.
package audit

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Version is the format of the records that this release writes.
const Version = 1

// The kinds of event.
const (
	Admit    = "admit"
	Refuse   = "refuse"
	Exit     = "exit"
	ExecExit = "exec-exit"
	Egress   = "egress"
	// These, and the policy's exec, connect and write, come from monitoring.
	Threshold = "threshold"
	Dropped   = "dropped"
)

// Record is one line of the log. It never holds the environment.
type Record struct {
	Version   int       `json:"version"`
	Time      time.Time `json:"time"`
	Event     string    `json:"event"`
	Namespace string    `json:"namespace"`
	ID        string    `json:"id"`
	Profile   string    `json:"profile"`
	Backend   string    `json:"backend"`
	Pod       string    `json:"pod,omitempty"`
	ExecID    string    `json:"exec_id,omitempty"`

	// Request is what was admitted or refused: create, exec, update or checkpoint.
	Request    string              `json:"request,omitempty"`
	Program    string              `json:"program,omitempty"`
	Policy     string              `json:"policy,omitempty"`
	Rule       string              `json:"rule,omitempty"`
	Traits     []string            `json:"traits,omitempty"`
	Egress     string              `json:"egress,omitempty"`
	PassedOver []policy.PassedOver `json:"passed_over,omitempty"`
	Violations []policy.Violation  `json:"violations,omitempty"`
	Waived     []policy.Violation  `json:"waived,omitempty"`
	Changes    []string            `json:"changes,omitempty"`

	// Attempt is an egress event. Monitoring uses its Action, Address, Port, Detail and Dropped too.
	egress.Attempt

	*Process
	Args []string `json:"args,omitempty"`
	Cwd  string   `json:"cwd,omitempty"`
	Path string   `json:"path,omitempty"`
	// Resolved is where Program or Path led, if elsewhere.
	Resolved string `json:"resolved,omitempty"`

	PeakMemory uint64  `json:"peak_memory,omitempty"`
	CPUSeconds float64 `json:"cpu_seconds,omitempty"`

	ExitCode *int `json:"exit_code,omitempty"`
	// Reason is set when something other than the workload or its client ended it.
	Reason string `json:"reason,omitempty"`
}

// Process is who did something, as the sandbox numbers them.
type Process struct {
	Pid    int    `json:"pid"`
	Parent int    `json:"parent"`
	UID    uint32 `json:"uid"`
}

// Subject returns the program, file or destination that a monitored event is about.
func (r *Record) Subject() string {
	if r.Address.IsValid() {
		return netip.AddrPortFrom(r.Address, r.Port).String()
	}
	return r.Program + r.Path
}

// Append adds a record to the log at path, whole or not at all.
//
// The file is opened for each record, so it can be renamed or truncated at any
// time, and no shim has to be told.
func Append(path string, r Record) error {
	_, err := AppendSized(path, r)
	return err
}

// AppendSized is Append, and returns the size of the line.
func AppendSized(path string, r Record) (int, error) {
	r.Version, r.Time = Version, time.Now().UTC()
	line, err := json.Marshal(r)
	if err != nil {
		return 0, err
	}
	return len(line) + 1, appendLine(path, append(line, '\n'))
}

func appendLine(path string, line []byte) error {
	f, err := open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	locked := lock(f)
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	// A power cut can leave half a line, which must not swallow this one.
	if last := make([]byte, 1); locked && info.Size() > 0 {
		if _, err := f.ReadAt(last, info.Size()-1); err == nil && last[0] != '\n' {
			line = append([]byte{'\n'}, line...)
		}
	}
	n, err := f.Write(line)
	if err != nil && n > 0 && locked {
		// The disk filled up in the middle of the record.
		return errors.Join(err, f.Truncate(info.Size()))
	}
	return err
}

func open(path string) (*os.File, error) {
	const flags = os.O_RDWR | os.O_APPEND | os.O_CREATE | unix.O_NOFOLLOW | unix.O_NOCTTY
	f, err := os.OpenFile(path, flags, 0o600)
	if !errors.Is(err, fs.ErrNotExist) {
		return f, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, flags, 0o600)
}

// lock keeps other shims from appending while a torn record is taken back. One
// write is atomic without it, so a holder that has stopped is not waited for.
func lock(f *os.File) bool {
	for delay := 50 * time.Microsecond; delay < time.Second; delay *= 2 {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return err == nil
		}
		time.Sleep(delay)
	}
	return false
}
