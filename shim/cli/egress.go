package cli

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

func describeAttempt(a network.Attempt) string {
	words := []string{a.Action, a.Protocol, a.Name}
	if a.Address.IsValid() {
		words = append(words, strings.TrimSuffix(netip.AddrPortFrom(a.Address, a.Port).String(), ":0"))
	}
	text := strings.Join(strings.Fields(strings.Join(words, " ")), " ")
	if a.Detail != "" {
		text += ": " + a.Detail
	}
	if len(a.Allow) > 0 && a.Action != network.Allowed {
		text += "; it needs network.allow = [" + strings.Join(quoted(a.Allow), ", ") + "]"
	}
	if a.Dropped > 0 {
		text += fmt.Sprintf(" (%d earlier attempts were not recorded)", a.Dropped)
	}
	return text
}

func quoted(texts []string) (list []string) {
	for _, text := range texts {
		list = append(list, strconv.QuoteToASCII(text))
	}
	return list
}

// allowList gathers the entries that egress records call for.
type allowList struct {
	entries         map[string]bool
	dropped, missed int
}

// allowListReport is the output of audit --allow-list --json.
type allowListReport struct {
	Allow   []string `json:"allow"`
	Dropped int      `json:"dropped"`
}

// add reports whether it is an egress record.
func (l *allowList) add(r *audit.Record) bool {
	l.missed += r.Missed
	if r.Event != audit.Egress {
		return false
	}
	l.dropped += r.Dropped
	for _, entry := range r.Allow {
		if !l.entries[entry] {
			l.entries[strings.Clone(entry)] = true // or it would keep its whole line in memory
		}
	}
	return true
}

func (l *allowList) print(cmd *cobra.Command, asJSON bool) error {
	report := allowListReport{Allow: orEmpty(slices.Sorted(maps.Keys(l.entries))), Dropped: l.dropped}
	if l.missed > 0 {
		cmd.PrintErrf("bulkhead: %d records could not be written to the log, so the list may be incomplete\n", l.missed)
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
	var text strings.Builder
	for _, entry := range quoted(report.Allow) {
		text.WriteString("  " + entry + ",\n")
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "network.allow = [\n%s]\n", text.String())
	return err
}
