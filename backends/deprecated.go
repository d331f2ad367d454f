package backends

import "github.com/bulkhead-runtime/bulkhead/internal/proc"

// Spent is the former name of ResourceUsage.
//
// Deprecated: Use [ResourceUsage].
type Spent = ResourceUsage

// Sweeper is the former form of CacheSweeper. bulkhead doctor accepts either.
//
// Deprecated: Implement [CacheSweeper].
type Sweeper interface {
	// Litter is the former name of [CacheSweeper.StaleCacheDirs].
	Litter() []string
}

// Identity names a host process in a way that a reused PID does not match.
//
// Deprecated: It is not part of the backend interface.
type Identity = proc.Identity

// Identify returns the Identity of a running process.
//
// Deprecated: It is not part of the backend interface.
func Identify(pid int) Identity {
	return proc.Identify(pid)
}
