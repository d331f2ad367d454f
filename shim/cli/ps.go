package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

type psOptions struct {
	namespace string
	json      bool
}

func psCommand(deps dependencies) *cobra.Command {
	var o psOptions
	cmd := &cobra.Command{
		Use:               "ps [flags]",
		Short:             "List this host's bulkhead containers, with their profiles and backends",
		Example:           "  bulkhead ps --namespace k8s.io",
		Args:              withUsage(cobra.NoArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.run(cmd, deps)
		},
	}
	cmd.Flags().StringVarP(&o.namespace, "namespace", "n", "", "only this containerd namespace `NAME`")
	cmd.Flags().BoolVar(&o.json, "json", false, "print JSON")
	return cmd
}

func (o *psOptions) run(cmd *cobra.Command, deps dependencies) error {
	if os.Geteuid() != 0 {
		return errors.New("only root can see the containers; use sudo")
	}

	// An unreadable record must not hide the other containers, so listErr is reported after they are printed.
	records, listErr := state.NewStore(deps.dirs).List()
	entries := []psEntry{}
	for _, r := range records {
		if o.namespace == "" || r.Namespace == o.namespace {
			entries = append(entries, newPsEntry(r))
		}
	}

	var printErr error
	if o.json {
		printErr = printJSON(cmd.OutOrStdout(), entries)
	} else {
		printErr = printPsTable(cmd.OutOrStdout(), entries)
	}
	return errors.Join(printErr, listErr)
}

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

func newPsEntry(r *state.Record) psEntry {
	e := psEntry{
		Namespace: r.Namespace,
		ID:        r.ID,
		Pod:       r.Pod,
		Profile:   r.Profile,
		Backend:   r.Backend,
		Status:    r.Status,
		Pid:       r.Pid,
		Created:   r.Created,
	}
	if r.Exit != nil {
		e.ExitCode = &r.Exit.Status
	} else if !r.Shim.Alive() {
		e.Status = "shim-lost"
	}
	return e
}

func printPsTable(w io.Writer, entries []psEntry) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAMESPACE\tID\tPOD\tPROFILE\tBACKEND\tSTATUS\tPID\tAGE")
	for _, e := range entries {
		pod := cmp.Or(shortID(e.Pod), "-")
		age := units.HumanDuration(time.Since(e.Created))
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\n",
			printable(e.Namespace), shortID(e.ID), pod,
			printable(e.Profile), printable(e.Backend), printable(e.Status), e.Pid, age)
	}
	return table.Flush()
}
