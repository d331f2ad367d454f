package cli

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends/egress"
)

func describeAttempt(a egress.Attempt) string {
	words := []string{a.Action, a.Protocol, a.Name}
	if a.Address.IsValid() {
		words = append(words, strings.TrimSuffix(netip.AddrPortFrom(a.Address, a.Port).String(), ":0"))
	}
	text := strings.Join(strings.Fields(strings.Join(words, " ")), " ")
	if a.Detail != "" {
		text += ": " + a.Detail
	}
	if len(a.Allow) > 0 && a.Action != egress.Allowed {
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
	Allow   []string `json:"allow"`
	Dropped int      `json:"dropped"`
}

func (l *allowList) add(a egress.Attempt) {
	l.Dropped += a.Dropped
	for _, entry := range a.Allow {
		if i, found := slices.BinarySearch(l.Allow, entry); !found {
			l.Allow = slices.Insert(l.Allow, i, entry)
		}
	}
}

func (l *allowList) print(cmd *cobra.Command, asJSON bool) error {
	if l.Allow = orEmpty(l.Allow); asJSON {
		return json.NewEncoder(cmd.OutOrStdout()).Encode(l)
	}
	if l.Dropped > 0 {
		cmd.PrintErrf("bulkhead: %d attempts came too fast to be recorded, so the list may be incomplete\n", l.Dropped)
	}
	var text strings.Builder
	for _, entry := range quoted(l.Allow) {
		text.WriteString("  " + entry + ",\n")
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "network.allow = [\n%s]\n", text.String())
	return err
}
