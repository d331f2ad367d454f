package backends

import (
	"net/netip"
	"time"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Event is something that a workload did, or tried to do. The workload controls every string in it.
type Event struct {
	// Kind is one of [AllEvents]. If Lost is set, it is the kind of the lost events, or empty if that is unknown.
	Kind string
	// Pid and Parent are PIDs inside the sandbox. Parent is 0 if the parent is outside it.
	Pid, Parent int
	UID         uint32
	Cwd         string
	// File is the program or the written file, as the workload named it. Resolved is the same path with its symlinks
	// resolved, if the backend knows it.
	File, Resolved string
	Args           []string
	Address        netip.AddrPort
	// Refused is true for an exec that is known to have failed for lack of permission.
	Refused bool
	// Lost is the number of events that the backend had to drop.
	Lost int
	// FileUnknown and ArgsUnknown are true if the backend could not read the whole path, or all the arguments.
	FileUnknown, ArgsUnknown bool
}

// AllEvents returns every kind of Event.
func AllEvents() []string {
	return []string{policy.EventExec, policy.EventConnect, policy.EventWrite}
}

// ResourceUsage is what a container, or the sandbox that it runs in, has used of the host.
type ResourceUsage struct {
	PeakMemory uint64
	CPU        time.Duration
}
