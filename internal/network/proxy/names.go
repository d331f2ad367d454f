package proxy

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	// maxResolutions bounds the pairs of a name and an address that are remembered.
	maxResolutions = 8192
	// maxNamesPerAddress bounds the work of judging one flow.
	maxNamesPerAddress = 32
)

// resolution is an address that a name has resolved to.
type resolution struct {
	name    string
	address netip.Addr
}

// nameTable remembers the DNS answers that the sandbox has been given.
//
// It ignores their TTLs, because clients do: npm keeps an address for minutes, and nginx or a JVM may keep one for good.
// Only the least recently used are forgotten.
type nameTable struct {
	mu     sync.Mutex
	recent *simplelru.LRU[resolution, struct{}]
	// byAddress has the names in recent, latest first. Its slices are never changed in place.
	byAddress map[netip.Addr][]string
}

func newNameTable() *nameTable {
	t := &nameTable{byAddress: map[netip.Addr][]string{}}
	t.recent, _ = simplelru.NewLRU(maxResolutions, t.onEvict) // Only a size below 1 fails.
	return t
}

func (t *nameTable) onEvict(r resolution, _ struct{}) {
	t.byAddress[r.address] = without(t.byAddress[r.address], r.name)
	if len(t.byAddress[r.address]) == 0 {
		delete(t.byAddress, r.address)
	}
}

// record notes an answer, and reports whether it changed the latest name of any address. It must return before the
// sandbox gets the answer, or the connection that follows could be refused.
func (t *nameTable) record(name string, addresses []netip.Addr) (changed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, address := range addresses {
		t.recent.Add(resolution{name, address}, struct{}{})
		names := t.byAddress[address]
		if len(names) > 0 && names[0] == name {
			continue
		}

		changed = true
		names = slices.Insert(without(names, name), 0, name)
		t.byAddress[address] = names
		if len(names) > maxNamesPerAddress {
			t.recent.Remove(resolution{names[maxNamesPerAddress], address})
		}
	}
	return changed
}

// namesOf returns the names that have resolved to an address, latest first. That counts as a use of them.
func (t *nameTable) namesOf(address netip.Addr) []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	names := t.byAddress[address]
	for _, name := range names {
		t.recent.Get(resolution{name, address})
	}
	return names
}

func without(names []string, name string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(other string) bool { return other == name })
}
