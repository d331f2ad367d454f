package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// dnsPort is the port of an entry that only lets its name resolve.
const dnsPort = 53

// allowList collects the entries of network.allow and network.allow_private that would permit the egress in a log.
type allowList struct {
	public, private entrySet
	// unsuggested counts the attempts that the rules block, and whose records suggest no entry.
	unsuggested int
	// dropped counts the attempts that the gateway did not report, because of its rate limit.
	dropped int
	// missed counts the records of any kind that could not be written to the log.
	missed int
}

// allowListReport is the output of audit --allow-list --json.
type allowListReport struct {
	Allow        []string `json:"allow"`
	AllowPrivate []string `json:"allow_private,omitempty"`
	Dropped      int      `json:"dropped"`
}

// entrySet holds each entry by its text. The value is zero if a policy would not accept that text.
type entrySet map[string]policy.Destination

func (s entrySet) add(entries []string) {
	for _, entry := range entries {
		if _, known := s[entry]; known {
			continue
		}
		// The entry is a substring of its line, so without the copy the map would keep the whole line alive.
		entry = strings.Clone(entry)
		destination, err := policy.ParseDestination(entry)
		if err != nil {
			destination = policy.Destination{}
		}
		s[entry] = destination
	}
}

func (l *allowList) add(r *audit.Record) {
	l.missed += r.Missed
	if r.Event != audit.Egress {
		return
	}

	l.dropped += r.Dropped
	l.public.add(r.Allow)
	l.private.add(r.AllowPrivate)
	isBlocked := r.Action == network.Blocked || r.Action == network.WouldBlock
	if isBlocked && len(r.Allow)+len(r.AllowPrivate) == 0 {
		l.unsuggested++
	}
}

// report sorts the lists. It omits NAME:53 where another entry covers the name, since any port lets a name resolve.
func (l *allowList) report() allowListReport {
	resolvable := map[string]bool{}
	for _, set := range []entrySet{l.public, l.private} {
		for _, d := range set {
			if d.Name != "" && d.Port != dnsPort {
				resolvable[d.Name] = true
			}
		}
	}

	needed := func(set entrySet) []string {
		return slices.DeleteFunc(slices.Sorted(maps.Keys(set)), func(entry string) bool {
			return set[entry].Port == dnsPort && coversName(resolvable, set[entry].Name)
		})
	}
	return allowListReport{Allow: orEmpty(needed(l.public)), AllowPrivate: needed(l.private), Dropped: l.dropped}
}

// coversName reports whether names has the name, or a wildcard for a domain above it.
func coversName(names map[string]bool, name string) bool {
	for _, parent, more := strings.Cut(name, "."); more; _, parent, more = strings.Cut(parent, ".") {
		if names["*."+parent] {
			return true
		}
	}
	return names[name]
}

func (l *allowList) print(cmd *cobra.Command, asJSON bool) error {
	report := l.report()
	if l.missed > 0 {
		cmd.PrintErrf("bulkhead: %d records could not be written to the log, so the list may be incomplete\n", l.missed)
	}
	if l.unsuggested > 0 {
		cmd.PrintErrf("bulkhead: %d attempts have no entry that can be suggested, so the list does not allow them; "+
			"to see why, use --event egress in place of --allow-list\n", l.unsuggested)
	}

	if asJSON {
		line, err := json.Marshal(report)
		if err != nil {
			return err
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n", audit.EscapeJSON(line))
		return err
	}

	if l.dropped > 0 {
		cmd.PrintErrf("bulkhead: %d attempts came too fast to be recorded, so the list may be incomplete\n", l.dropped)
	}
	text := formatTOMLList("network.allow", report.Allow)
	if len(report.AllowPrivate) > 0 {
		text += formatTOMLList("network.allow_private", report.AllowPrivate)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), text)
	return err
}

func formatTOMLList(key string, entries []string) string {
	var lines strings.Builder
	for _, entry := range quoteAll(entries) {
		lines.WriteString("  " + entry + ",\n")
	}
	return key + " = [\n" + lines.String() + "]\n"
}
