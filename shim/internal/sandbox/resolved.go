package sandbox

import (
	"cmp"
	"net/netip"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// resolvedGeneration is how many of the latest addresses are sure to keep their names.
const resolvedGeneration = 2048

// resolvedNames remembers the name that last resolved to each address, for the monitor's connect records.
type resolvedNames struct {
	mu sync.Mutex
	// When recent is full, it replaces older.
	recent, older map[netip.Addr]string
}

func (r *resolvedNames) add(resolved network.Resolved) {
	if !policy.IsHostName(resolved.Name) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, address := range resolved.Addresses {
		r.put(address.WithZone("").Unmap(), resolved.Name)
	}
}

// nameOf returns "" for an address that no name is known for.
func (r *resolvedNames) nameOf(address netip.Addr) string {
	address = address.Unmap()
	r.mu.Lock()
	defer r.mu.Unlock()

	name := cmp.Or(r.recent[address], r.older[address])
	if name != "" {
		// A client can keep using an address long after it looked it up.
		r.put(address, name)
	}
	return name
}

func (r *resolvedNames) put(address netip.Addr, name string) {
	if r.recent == nil || len(r.recent) >= resolvedGeneration {
		r.older = r.recent
		r.recent = map[netip.Addr]string{}
	}
	r.recent[address] = name
}
