// Package audit owns the audit log: its records, how many shims append to one
// file, and how it is read back.
package audit

import (
	"net/netip"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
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
// A new field needs a line in decodeField, and a new text or list one in cutTo.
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
	network.Attempt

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

	// Missed counts the earlier records of this sandbox that could not be written, and went to containerd's log.
	Missed int `json:"missed,omitempty"`
	// Truncated is set if texts or lists were cut to fit the record. Omitted counts the list entries that were left out.
	Truncated bool `json:"truncated,omitempty"`
	Omitted   int  `json:"omitted,omitempty"`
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
