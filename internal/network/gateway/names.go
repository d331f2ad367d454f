package gateway

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	// maxRemembered bounds the addresses that are known, and those that are open.
	maxRemembered = 4096
	// grace is added to each TTL, because programs such as the JVM keep answers for a fixed time.
	grace  = 30 * time.Second
	maxTTL = 24 * time.Hour
)

// door opens and closes destinations. Port 0 stands for all.
type door interface {
	change(opened, closed []netip.AddrPort) error
}

// names remembers what the sandbox has resolved, and keeps the addresses of allowed names open.
type names struct {
	rules *rules
	door  door

	mu      sync.Mutex
	seen    *simplelru.LRU[netip.Addr, string]
	open    *simplelru.LRU[netip.AddrPort, time.Time]
	evicted []netip.AddrPort
}

func newNames(r *rules, d door) *names {
	n := &names{rules: r, door: d}
	n.seen, _ = simplelru.NewLRU[netip.Addr, string](maxRemembered, nil) // only a size of zero fails
	n.open, _ = simplelru.NewLRU(maxRemembered, func(d netip.AddrPort, _ time.Time) { n.evicted = append(n.evicted, d) })
	return n
}

// learn takes in an answer. It must return before the sandbox gets that answer.
func (n *names) learn(name string, addresses []netip.Addr, ttl time.Duration) error {
	entries, until := n.rules.forName(name), time.Now().Add(min(ttl, maxTTL)+grace)
	n.mu.Lock()
	defer n.mu.Unlock()
	var opened []netip.AddrPort
	for _, a := range addresses {
		if n.seen.Add(a, name); !n.rules.public(a) {
			continue
		}
		for _, entry := range entries {
			d := netip.AddrPortFrom(a, entry.Port)
			if earlier, isOpen := n.open.Get(d); !isOpen {
				opened = append(opened, d)
			} else if earlier.After(until) {
				continue
			}
			n.open.Add(d, until)
		}
	}
	return n.apply(opened)
}

// apply must be called with mu held.
func (n *names) apply(opened []netip.AddrPort) error {
	// One answer can push a destination out and then bring it back.
	closed := slices.DeleteFunc(n.evicted, n.open.Contains)
	slices.SortFunc(closed, netip.AddrPort.Compare)
	n.evicted = nil
	if len(opened)+len(closed) == 0 {
		return nil
	}
	return n.door.change(opened, slices.Compact(closed))
}

// expire closes destinations as their time runs out. Connections that are open go on.
func (n *names) expire(ticks <-chan time.Time) error {
	for now := range ticks {
		n.mu.Lock()
		for _, d := range n.open.Keys() {
			if until, _ := n.open.Peek(d); until.Before(now) {
				n.open.Remove(d)
			}
		}
		err := n.apply(nil)
		n.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return nil
}

// of returns the name that last resolved to an address.
func (n *names) of(a netip.Addr) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	name, _ := n.seen.Get(a)
	return name
}
