package proxy

import (
	"context"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Under network.proxy each name gets an address of its own from one of these ranges. The name need not resolve on this
// host then, and a SYN alone says which name to ask the upstream proxy for.
var (
	// Synthetic4 is a part of the range for benchmarks, which no public server is in.
	Synthetic4 = netip.MustParsePrefix("198.19.0.0/16")
	// Synthetic6 is for a sandbox that has no IPv4 address.
	Synthetic6 = netip.MustParsePrefix("fd62:756c:6b68:1::/112")
)

const (
	maxSyntheticNames = 8192
	syntheticTTL      = 30 * time.Second
	// localLookupTimeout is how long a query waits for the host's resolvers, which may ignore outside names.
	localLookupTimeout = 2 * time.Second
)

// syntheticName is a name that has been given a synthetic address.
type syntheticName struct {
	name    string
	address netip.Addr
	// actual has the addresses that the name resolved to on this host, at the time checked.
	actual  []netip.Addr
	checked time.Time
}

type syntheticTable struct {
	prefix netip.Prefix

	mu        sync.Mutex
	byName    *simplelru.LRU[string, *syntheticName]
	byAddress map[netip.Addr]*syntheticName
	last      netip.Addr
}

func newSyntheticTable(useIPv4 bool) *syntheticTable {
	t := &syntheticTable{prefix: Synthetic6, byAddress: map[netip.Addr]*syntheticName{}}
	if useIPv4 {
		t.prefix = Synthetic4
	}
	t.last = t.prefix.Addr()
	onEvict := func(_ string, entry *syntheticName) { delete(t.byAddress, entry.address) }
	t.byName, _ = simplelru.NewLRU(maxSyntheticNames, onEvict) // Only a size below 1 fails.
	return t
}

// assign notes a name's real addresses, and returns its synthetic one.
func (t *syntheticTable) assign(name string, actual []netip.Addr) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()

	entry, ok := t.byName.Get(name)
	if !ok {
		entry = &syntheticName{name: name, address: t.nextFree()}
		t.byName.Add(name, entry)
		t.byAddress[entry.address] = entry
	}
	// A name that has stopped resolving keeps its addresses, so that its DNS server cannot end the check by going silent.
	if len(actual) > 0 {
		entry.actual = actual
	}
	entry.checked = time.Now()
	return entry.address
}

// nextFree goes round the whole range before it gives an address out again.
func (t *syntheticTable) nextFree() netip.Addr {
	for {
		t.last = t.last.Next()
		if !t.prefix.Contains(t.last.Next()) {
			t.last = t.prefix.Addr().Next()
		}
		if t.byAddress[t.last] == nil {
			return t.last
		}
	}
}

// fresh returns a name's entry if it was checked recently.
func (t *syntheticTable) fresh(name string) (syntheticName, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	entry, ok := t.byName.Get(name)
	if !ok || time.Since(entry.checked) > syntheticTTL {
		return syntheticName{}, false
	}
	return *entry, true
}

// nameBehind returns the name that a synthetic address stands for, and its real addresses. If those are old, it has them
// looked up again for the connections that follow.
func (r *resolver) nameBehind(address netip.Addr) (name string, actual []netip.Addr, ok bool) {
	t := r.synthetic
	t.mu.Lock()
	defer t.mu.Unlock()
	entry := t.byAddress[address]
	if entry == nil {
		return "", nil, false
	}

	t.byName.Get(entry.name)
	s := r.current.Load()
	if time.Since(entry.checked) > syntheticTTL && s.Lookup(s.Enforced, entry.name).Allowed {
		entry.checked = time.Now()
		go func() { t.assign(entry.name, r.lookUpLocally(entry.name)) }()
	}
	return entry.name, entry.actual, true
}

func (r *resolver) lookUpLocally(name string) []netip.Addr {
	ctx, cancel := context.WithTimeout(context.Background(), localLookupTimeout)
	defer cancel()
	return r.lookUp(ctx, name)
}

// answerForProxy answers an A or AAAA query with a synthetic address, if the name's connections go through network.proxy.
// It reports whether they do.
func (r *resolver) answerForProxy(s *settings, name string, reply *dns.Msg, redirected bool) bool {
	d := destination{remote: remote{Protocol: unix.IPPROTO_TCP}, name: name, synthetic: true}
	if !policy.IsHostName(name) || !s.usesProxy(d) {
		return false
	}
	// Docker's server forwards what it does not know to this one. It is the workload's own query that gets the address.
	if redirected && r.hasSharedResolver(s) {
		return false
	}

	entry, isFresh := r.synthetic.fresh(name)
	d.actual = entry.actual
	if !isFresh {
		d.actual = r.lookUpLocally(name)
	}
	if !s.usesProxy(d) || (len(d.actual) == 0 && r.isLocalName(s, name)) {
		return false
	}
	if !isFresh {
		entry.address = r.synthetic.assign(name, d.actual)
		if r.config.ReportNames {
			r.reporter.resolved(name, []netip.Addr{entry.address})
		}
	}

	question := reply.Question[0]
	header := dns.RR_Header{
		Name:   question.Name,
		Rrtype: question.Qtype,
		Class:  dns.ClassINET,
		Ttl:    uint32(syntheticTTL.Seconds()),
	}
	switch {
	case question.Qtype == dns.TypeA && entry.address.Is4():
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: entry.address.AsSlice()}}
	case question.Qtype == dns.TypeAAAA && entry.address.Is6():
		reply.Answer = []dns.RR{&dns.AAAA{Hdr: header, AAAA: entry.address.AsSlice()}}
	}
	return true
}

func (*resolver) hasSharedResolver(s *settings) bool {
	return len(s.resolvers) > 0 && s.resolvers[0].Shared
}

// isLocalName reports whether a name that does not resolve on this host is unlikely to exist for the upstream proxy
// either. The client must get NXDOMAIN for those, or it would not go on to its next search domain.
func (r *resolver) isLocalName(s *settings, name string) bool {
	if s.lists(name) {
		return r.isSearchExpansion(s, name) && !r.isShortNameInSearchDomain(s, name)
	}
	return !strings.Contains(name, ".") || len(r.cutSearchDomain(name)) > 0
}
