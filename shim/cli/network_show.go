package cli

import (
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

func networkShowCommand(deps dependencies) *cobra.Command {
	var o sandboxOptions
	cmd := &cobra.Command{
		Use:   "show [flags] ID",
		Short: "Print a running sandbox's egress rules, and what they have blocked",
		Long: `Print a running sandbox's egress rules, and each destination that they have
blocked, with the command that would allow it.` + idHelp,
		Example:           "  bulkhead network show agent",
		Args:              withUsage(cobra.ExactArgs(1)),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			containers, err := listContainers(deps.dirs)
			if err != nil {
				return err
			}
			sandbox, err := containers.find(o.namespace, args[0])
			if err != nil {
				return err
			}
			status, err := sandbox.status()
			if err != nil {
				return fmt.Errorf("%s: %w", sandbox, err)
			}

			report := newShowReport(sandbox, containers.argumentsFor(sandbox), status)
			report.Stale = newPolicyFiles(deps.backends).isStale(sandbox)
			if o.json {
				return printJSON(cmd.OutOrStdout(), report)
			}
			return report.print(cmd.OutOrStdout(), sandbox)
		},
	}
	o.addFlags(cmd)
	return cmd
}

// showReport is the output of network show --json.
type showReport struct {
	Namespace string `json:"namespace"`
	ID        string `json:"id"`
	Profile   string `json:"profile"`
	Policy    string `json:"policy"`
	Stale     bool   `json:"stale"`
	Egress    string `json:"egress"`
	// Watched is set if the audit log checks connections by a stricter mode.
	Watched   string         `json:"watched,omitempty"`
	Learn     bool           `json:"learn"`
	Proxy     string         `json:"proxy,omitempty"`
	NoProxy   []string       `json:"no_proxy"`
	Allow     []shownEntry   `json:"allow"`
	Deny      []shownEntry   `json:"deny"`
	Changes   []shownChange  `json:"changes"`
	Blocked   []shownBlocked `json:"blocked"`
	Forgotten int            `json:"forgotten"`

	Secrets []shownSecret   `json:"secrets"`
	HTTP    []shownHTTPRule `json:"http"`
	// AuditHTTP is set if the HTTP rules only record what they would deny.
	AuditHTTP bool `json:"audit_http,omitempty"`
}

type shownEntry struct {
	Destination string `json:"destination"`
	Source      string `json:"source"`
}

type shownChange struct {
	Action      string    `json:"action"`
	Destination string    `json:"destination"`
	Private     bool      `json:"private,omitempty"`
	Expires     time.Time `json:"expires,omitzero"`
}

type shownBlocked struct {
	Protocol string     `json:"protocol"`
	Name     string     `json:"name,omitempty"`
	Address  netip.Addr `json:"address,omitzero"`
	Port     uint16     `json:"port,omitempty"`
	Detail   string     `json:"detail,omitempty"`
	Count    int        `json:"count"`
	Last     time.Time  `json:"last"`
	Commands []string   `json:"commands"`
}

// newShowReport takes arguments, which name the sandbox on a command line.
func newShowReport(sandbox sandboxRef, arguments string, status control.Status) *showReport {
	rules := status.Rules
	profileRules := egress.Rules{Network: rules.Network}
	report := &showReport{
		Namespace: sandbox.Namespace,
		ID:        sandbox.ID,
		Profile:   sandbox.Profile,
		Policy:    admission.Policy{Path: sandbox.Policy}.Name(),
		Egress:    rules.Enforced.String(),
		Learn:     rules.Learn,
		NoProxy:   formatDestinations(rules.NoProxy),
		Allow:     showEntries(profileRules.Allowing()),
		Deny:      showEntries(profileRules.Denying()),
		Changes:   []shownChange{},
		Blocked:   []shownBlocked{},
		Forgotten: status.Forgotten,
		Secrets:   orEmpty(showSecrets(rules.Secrets)),
		HTTP:      orEmpty(showHTTPRules(rules.HTTP)),
		AuditHTTP: rules.AuditHTTP,
	}
	if rules.Watched > rules.Enforced {
		report.Watched = rules.Watched.String()
	}
	if rules.HasProxy() {
		report.Proxy = proxyURL(rules.Proxy)
	}
	for _, change := range rules.Changes {
		report.Changes = append(report.Changes, showChange(change))
	}
	for _, blocked := range status.Blocked {
		report.Blocked = append(report.Blocked, showBlocked(blocked, arguments))
	}
	return report
}

func showEntries(entries []egress.Entry) []shownEntry {
	shown := make([]shownEntry, len(entries))
	for i, entry := range entries {
		shown[i] = shownEntry{Destination: control.FormatDestination(entry.Destination), Source: entry.Source}
	}
	return shown
}

func showChange(change egress.Change) shownChange {
	action := "allow"
	if change.Revoked {
		action = "revoke"
	}
	destination := control.FormatDestination(change.Destination)
	return shownChange{Action: action, Destination: destination, Private: change.Private, Expires: change.Expires}
}

func showBlocked(blocked control.Blocked, arguments string) shownBlocked {
	shown := shownBlocked{
		Protocol: blocked.Protocol,
		Name:     blocked.Name,
		Address:  blocked.Address,
		Port:     blocked.Port,
		Detail:   blocked.Detail,
		Count:    blocked.Count,
		Last:     blocked.Last,
		Commands: []string{},
	}
	for _, grant := range blocked.Needs {
		if command := allowCommandFor(arguments, grant); command != "" {
			shown.Commands = append(shown.Commands, command)
		}
	}
	return shown
}

func (r *showReport) print(w io.Writer, sandbox sandboxRef) error {
	fmt.Fprintf(w, "%s has egress %s\n", sandbox, r.describeMode())
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "  profile\t%s, from %s\n", printable(r.Profile), r.describePolicy())
	if r.Proxy != "" {
		fmt.Fprintf(table, "  proxy\t%s\n", r.Proxy)
	}
	if len(r.NoProxy) > 0 {
		fmt.Fprintf(table, "  no_proxy\t%s\n", strings.Join(r.NoProxy, ", "))
	}
	for _, entry := range r.Allow {
		fmt.Fprintf(table, "  allow\t%s\t%s\n", entry.Destination, entry.Source)
	}
	for _, entry := range r.Deny {
		fmt.Fprintf(table, "  deny\t%s\t%s\n", entry.Destination, entry.Source)
	}
	r.printInterception(table)

	if len(r.Changes) > 0 {
		fmt.Fprintln(table, "\nChanges, oldest first:")
	}
	for _, change := range r.Changes {
		fmt.Fprintf(table, "  %s\t%s\n", change.Action, change.describe())
	}
	if err := table.Flush(); err != nil {
		return err
	}
	r.printBlocked(w)
	return nil
}

func (r *showReport) printInterception(table io.Writer) {
	for _, secret := range r.Secrets {
		fmt.Fprintf(table, "  secret\t%s\n", secret.describe())
	}
	suffix := ""
	if r.AuditHTTP {
		suffix = " (audit mode)"
	}
	for _, rule := range r.HTTP {
		for _, line := range rule.lines() {
			fmt.Fprintf(table, "  http\t%s%s\n", line, suffix)
		}
	}
}

func (r *showReport) describeMode() string {
	switch {
	case r.Learn:
		return r.Egress + ", and is learning an allow-list (network.learn)"
	case r.Watched != "":
		return r.Egress + ", and is audited as " + r.Watched + " (audit mode)"
	default:
		return r.Egress
	}
}

func (r *showReport) describePolicy() string {
	if r.Stale {
		return printable(r.Policy) + " (stale: see bulkhead policy reload)"
	}
	return printable(r.Policy)
}

func (c shownChange) describe() string {
	text := c.Destination
	if c.Private {
		text += ", with private addresses"
	}
	if !c.Expires.IsZero() {
		text += ", until " + formatTime(c.Expires)
	}
	return text
}

func (r *showReport) printBlocked(w io.Writer) {
	if len(r.Blocked) == 0 && r.Forgotten == 0 {
		return
	}
	fmt.Fprintln(w, "\nBlocked, latest last:")
	if r.Forgotten > 0 {
		fmt.Fprintf(w, "  %d earlier destinations are only in the audit log\n", r.Forgotten)
	}
	for _, blocked := range r.Blocked {
		fmt.Fprintf(w, "  %s %s, %s", printable(blocked.Protocol), blocked.describeTarget(), blocked.describeCount())
		if blocked.Detail != "" {
			fmt.Fprint(w, ": ", printable(blocked.Detail))
		}
		fmt.Fprintln(w)
		for _, command := range blocked.Commands {
			fmt.Fprintln(w, "    "+command)
		}
	}
}

func (b shownBlocked) describeTarget() string {
	if b.Name == "" && b.Address.IsValid() {
		return egress.Target{Address: b.Address, Port: b.Port}.AddressEntry()
	}
	// The quotes keep a name with spaces from passing for the rest of the line, or for a command.
	name := b.Name
	if !policy.IsHostName(name) {
		name = strconv.QuoteToASCII(name)
	}
	if b.Port == 0 || b.Protocol == "dns" {
		return name
	}
	return fmt.Sprintf("%s:%d", name, b.Port)
}

func (b shownBlocked) describeCount() string {
	if b.Count == 1 {
		return "once"
	}
	return fmt.Sprintf("%d times", b.Count)
}
