package sandbox

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

// These bound what a workload can make the shim hold.
const (
	maxBlocked     = 256
	maxBlockedText = 300
)

// blockedList remembers the destinations that a sandbox was last kept from, for `bulkhead network show`.
type blockedList struct {
	mu sync.Mutex
	// entries is in the order of the destinations' last attempts.
	entries   []blockedEntry
	forgotten int
}

type blockedEntry struct {
	control.Blocked
	// wasDenied is whether network.deny or a revocation blocked the last attempt.
	wasDenied bool
}

// add notes an attempt that was blocked under judge's rules.
func (l *blockedList) add(attempt network.Attempt, judge *egress.Judge) {
	entry := blockedEntry{Blocked: control.Blocked{
		Protocol: clip(attempt.Protocol),
		Name:     clip(attempt.Name),
		Address:  attempt.Address.WithZone(""),
		Port:     attempt.Port,
		Detail:   clip(attempt.Detail),
		Count:    1,
		Last:     time.Now().UTC(),
		Needs:    control.ParseSuggestions(attempt.Allow, attempt.AllowPrivate),
	}}
	entry.wasDenied = entry.verdict(judge).Denied()

	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.entries, entry.sameDestination); i >= 0 {
		entry.Count += l.entries[i].Count
		l.entries = slices.Delete(l.entries, i, i+1)
	} else if len(l.entries) == maxBlocked {
		l.entries = slices.Delete(l.entries, 0, 1)
		l.forgotten++
	}
	l.entries = append(l.entries, entry)
}

// clip copies the text, so that a part of a long one does not keep all of it in memory.
func clip(text string) string {
	return strings.Clone(text[:min(len(text), maxBlockedText)])
}

// sameDestination ignores the address behind a name, since a name can have many.
func (e blockedEntry) sameDestination(other blockedEntry) bool {
	sameHost := e.Name == other.Name && (e.Name != "" || e.Address == other.Address)
	return sameHost && e.Protocol == other.Protocol && e.Port == other.Port
}

func (e blockedEntry) verdict(judge *egress.Judge) egress.Verdict {
	if e.Protocol == "dns" {
		return judge.Lookup(judge.Enforced, e.Name)
	}
	return judge.Connect(judge.Enforced, egress.Target{Name: e.Name, Address: e.Address, Port: e.Port})
}

// stillBlocked returns the destinations that judge's rules have not let through since, and what each needs now.
func (l *blockedList) stillBlocked(judge *egress.Judge) (blocked []control.Blocked, forgotten int) {
	l.mu.Lock()
	entries := slices.Clone(l.entries)
	forgotten = l.forgotten
	l.mu.Unlock()

	allowing := judge.Allowing()
	for _, entry := range entries {
		if current, isBlocked := entry.under(judge, allowing); isBlocked {
			blocked = append(blocked, current)
		}
	}
	return blocked, forgotten
}

// under judges an entry again. The gateway knew more than judge does, such as the host's addresses and what the
// connection sent. So an entry counts as allowed only if what blocked it has changed.
func (e blockedEntry) under(judge *egress.Judge, allowing []egress.Entry) (current control.Blocked, isBlocked bool) {
	current = e.Blocked
	verdict := e.verdict(judge)
	switch {
	case judge.Enforced == policy.EgressNone:
		current.Needs = nil
		return current, true
	case verdict.Denied():
		current.Detail = verdict.Reason
		current.Needs = e.needsToLift(verdict.Entry, allowing)
		return current, true
	case e.wasDenied:
		current.Detail = verdict.Reason
		current.Needs = control.ParseSuggestions(verdict.Allow, verdict.AllowPrivate)
		return current, !verdict.Allowed
	case len(e.Needs) == 0:
		return current, true
	}

	current.Needs = slices.DeleteFunc(slices.Clone(e.Needs), func(need control.Grant) bool {
		return slices.ContainsFunc(allowing, func(entry egress.Entry) bool {
			// A listed address reaches a private one too.
			reaches := entry.Private || !need.Private || entry.Name == ""
			return reaches && egress.Contains(entry.Destination, need.Destination)
		})
	})
	// Another entry can do in place of the suggested one: a listed address, or for a query the name with any port.
	needsPrivate := slices.ContainsFunc(e.Needs, func(need control.Grant) bool { return need.Private })
	byAddress := verdict.Allowed && verdict.Entry.Prefix.IsValid()
	resolves := e.Protocol == "dns" && verdict.ByName() && !needsPrivate
	return current, len(current.Needs) > 0 && !byAddress && !resolves
}

// needsToLift returns the grant that lifts a revocation for the entry. No grant lifts network.deny.
func (e blockedEntry) needsToLift(denial egress.Entry, allowing []egress.Entry) []control.Grant {
	if denial.Source != egress.SourceRevocation {
		return nil
	}
	target := egress.Target{Name: e.Name, Address: e.Address, Port: e.Port}
	switch {
	case denial.Name == "" && e.Name != "":
		// Only a grant of the address would lift it, and that would turn the check of the name off.
		return nil
	case denial.Name == "":
		return control.ParseSuggestions([]string{target.AddressEntry()}, nil)
	case e.Protocol == "dns":
		const httpsPort = 443
		target.Port = cmp.Or(denial.Port, portOfFirstEntry(allowing, e.Name), httpsPort)
	}
	return control.ParseSuggestions([]string{target.NameEntry()}, nil)
}

// portOfFirstEntry returns the first port that the entries give a name, or 0.
func portOfFirstEntry(entries []egress.Entry, name string) uint16 {
	for _, entry := range entries {
		if entry.Port != 0 && egress.Contains(entry.Destination, policy.Destination{Name: name, Port: entry.Port}) {
			return entry.Port
		}
	}
	return 0
}
