package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// psEntry is one element of the output of ps --json.
type psEntry struct {
	Namespace string    `json:"namespace"`
	ID        string    `json:"id"`
	Pod       string    `json:"pod,omitempty"`
	Profile   string    `json:"profile"`
	Backend   string    `json:"backend"`
	Status    string    `json:"status"`
	Pid       int       `json:"pid"`
	Created   time.Time `json:"created"`
	ExitCode  *int      `json:"exit_code,omitempty"`
}

func psCommand() *cobra.Command {
	var namespace string
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "ps [flags]",
		Short:             "List this node's bulkhead containers, with their profiles and backends",
		Example:           "  bulkhead ps --namespace k8s.io",
		Args:              withUsage(cobra.NoArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if os.Geteuid() != 0 {
				return errors.New("only root can see the containers; use sudo")
			}
			records, listErr := state.NewStore(backends.DefaultDirs()).List()
			entries := []psEntry{}
			for _, r := range records {
				if namespace == "" || r.Namespace == namespace {
					entries = append(entries, entryOf(r))
				}
			}
			if asJSON {
				return errors.Join(printJSON(cmd.OutOrStdout(), entries), listErr)
			}
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			fmt.Fprintln(table, "NAMESPACE\tID\tPOD\tPROFILE\tBACKEND\tSTATUS\tPID\tAGE")
			for _, e := range entries {
				fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\n", printable(e.Namespace), shortID(e.ID), cmp.Or(shortID(e.Pod), "-"),
					printable(e.Profile), printable(e.Backend), printable(e.Status), e.Pid, units.HumanDuration(time.Since(e.Created)))
			}
			return errors.Join(table.Flush(), listErr)
		},
	}
	cmd.Flags().StringVarP(&namespace, "namespace", "n", "", "only this containerd namespace `NAME`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func entryOf(r *state.Record) psEntry {
	e := psEntry{Namespace: r.Namespace, ID: r.ID, Pod: r.Pod, Profile: r.Profile, Backend: r.Backend, Status: r.Status, Pid: r.Pid, Created: r.Created}
	if r.Exit != nil {
		e.ExitCode = &r.Exit.Status
	} else if !r.Shim.Alive() {
		e.Status = "shim-lost"
	}
	return e
}

// shortID shortens a generated ID as the clients do.
func shortID(id string) string {
	const generated, shown = 64, 12
	if len(id) == generated {
		id = id[:shown]
	}
	return printable(id)
}
