package gateway

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	// maxResolved bounds the addresses whose names are remembered, and separately the destinations in the allow set.
	maxResolved = 4096
	// ttlGrace is added to each TTL, because programs such as the JVM cache answers for a fixed time.
	ttlGrace = 30 * time.Second
	maxTTL   = 24 * time.Hour
)

// allowSet is the set of destinations that the sandbox may reach because an allowed name resolved to them. Port 0
// stands for every port. In production it is a pair of nftables sets.
type allowSet interface {
	// update fails if a destination in removed is not in the set.
	update(added, removed []netip.AddrPort) error
}

// resolvedNames remembers the DNS answers that the sandbox has been given, and keeps the allow set in step with them.
type resolvedNames struct {
	egress *egressPolicy

	// mu guards the fields below, and serializes the calls to allowSet.
	mu       sync.Mutex
	allowSet allowSet
	// lastName has the name that last resolved to each address, allowed or not, for the audit log.
	lastName *simplelru.LRU[netip.Addr, string]
	// expiries has each destination in the allow set, with the time at which it must be removed.
	expiries *simplelru.LRU[netip.AddrPort, time.Time]
	// evicted has the destinations that have left expiries, and are still to be removed from the allow set.
	evicted []netip.AddrPort
}

func newResolvedNames(egress *egressPolicy, set allowSet) *resolvedNames {
	n := &resolvedNames{egress: egress, allowSet: set}
	onEvict := func(destination netip.AddrPort, _ time.Time) { n.evicted = append(n.evicted, destination) }
	// NewLRU fails only for a size below 1.
	n.lastName, _ = simplelru.NewLRU[netip.Addr, string](maxResolved, nil)
	n.expiries, _ = simplelru.NewLRU(maxResolved, onEvict)
	return n
}

// record notes a DNS answer, and adds its public addresses to the allow set if the name is allowed. It must return
// before the sandbox gets the answer, or the connection that follows could be refused.
func (n *resolvedNames) record(name string, addresses []netip.Addr, ttl time.Duration) error {
	entries := n.egress.entriesForName(name)
	expiry := time.Now().Add(min(ttl, maxTTL) + ttlGrace)

	n.mu.Lock()
	defer n.mu.Unlock()

	var added []netip.AddrPort
	for _, address := range addresses {
		n.lastName.Add(address, name)
		// A name never allows an address that is not public, which stops DNS rebinding.
		if !n.egress.isPublic(address) {
			continue
		}
		for _, entry := range entries {
			destination := netip.AddrPortFrom(address, entry.Port)
			current, inSet := n.expiries.Get(destination)
			if !inSet {
				added = append(added, destination)
			}
			// A shorter TTL does not cut an earlier answer's time short.
			if !inSet || !current.After(expiry) {
				n.expiries.Add(destination, expiry)
			}
		}
	}
	return n.updateAllowSet(added)
}

// updateAllowSet adds the given destinations, and removes the evicted ones. The caller must hold mu.
func (n *resolvedNames) updateAllowSet(added []netip.AddrPort) error {
	// One large answer can evict a destination and then add it again, more than once.
	removed := slices.DeleteFunc(n.evicted, n.expiries.Contains)
	slices.SortFunc(removed, netip.AddrPort.Compare)
	removed = slices.Compact(removed)
	n.evicted = nil

	if len(added) == 0 && len(removed) == 0 {
		return nil
	}
	return n.allowSet.update(added, removed)
}

// expireEvery calls expire at each interval. It returns only on an error.
func (n *resolvedNames) expireEvery(interval time.Duration) error {
	ticks := time.Tick(interval)
	for {
		now := <-ticks
		if err := n.expire(now); err != nil {
			return err
		}
	}
}

// expire removes the destinations whose time has run out. Established connections continue, because conntrack knows them.
func (n *resolvedNames) expire(now time.Time) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, destination := range n.expiries.Keys() {
		if expiry, _ := n.expiries.Peek(destination); expiry.Before(now) {
			n.expiries.Remove(destination)
		}
	}
	return n.updateAllowSet(nil)
}

// nameOf returns the name that last resolved to an address, or "".
func (n *resolvedNames) nameOf(address netip.Addr) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	name, _ := n.lastName.Get(address)
	return name
}
