package backends

import (
	"net/netip"
	"time"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Event is something that a workload did, or tried to. All its text is the workload's.
type Event struct {
	// Kind is one of the policy's events. With Lost it is the kind that was lost, or empty if that is not known.
	Kind string
	// Pid and Parent are as the sandbox numbers them. A parent outside it is 0.
	Pid, Parent int
	UID         uint32
	Cwd         string
	// File is the program or the written file, as it was named. Resolved is where that led, if it is known.
	File, Resolved string
	Args           []string
	Address        netip.AddrPort
	// Refused is set for an exec that is known to have lacked permission.
	Refused bool
	// Lost counts events that the backend could not pass on.
	Lost int
	// FileUnknown and ArgsUnknown say that the backend could not read all of the file's path, or of the arguments.
	FileUnknown, ArgsUnknown bool
}

// Spent is what a container, or the sandbox that it is in, has used of the node.
type Spent struct {
	PeakMemory uint64
	CPU        time.Duration
}

// AllEvents returns the kinds of Event.
func AllEvents() []string { return []string{policy.EventExec, policy.EventConnect, policy.EventWrite} }
