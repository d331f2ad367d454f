package cli

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// allowList collects the entries of network.allow that would permit the egress in a log.
type allowList struct {
	entries map[string]bool
	// dropped counts the attempts that the gateway did not report, because of its rate limit.
	dropped int
	// missed counts the records of any kind that could not be written to the log.
	missed int
}

// allowListReport is the output of audit --allow-list --json.
type allowListReport struct {
	Allow   []string `json:"allow"`
	Dropped int      `json:"dropped"`
}

func (l *allowList) add(r *audit.Record) {
	l.missed += r.Missed
	if r.Event != audit.Egress {
		return
	}

	l.dropped += r.Dropped
	for _, entry := range r.Allow {
		if !l.entries[entry] {
			// The entry is a substring of its line, so without the copy the map would keep the whole line alive.
			l.entries[strings.Clone(entry)] = true
		}
	}
}

func (l *allowList) print(cmd *cobra.Command, asJSON bool) error {
	entries := orEmpty(slices.Sorted(maps.Keys(l.entries)))
	if l.missed > 0 {
		cmd.PrintErrf("bulkhead: %d records could not be written to the log, so the list may be incomplete\n", l.missed)
	}

	if asJSON {
		line, err := json.Marshal(allowListReport{Allow: entries, Dropped: l.dropped})
		if err != nil {
			return err
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n", audit.EscapeJSON(line))
		return err
	}

	if l.dropped > 0 {
		cmd.PrintErrf("bulkhead: %d attempts came too fast to be recorded, so the list may be incomplete\n", l.dropped)
	}
	var text strings.Builder
	for _, entry := range quoteAll(entries) {
		text.WriteString("  " + entry + ",\n")
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "network.allow = [\n%s]\n", text.String())
	return err
}
