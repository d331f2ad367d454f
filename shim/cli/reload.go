package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// parallelReloads keeps one stopped shim from holding up the others.
const parallelReloads = 16

func policyReloadCommand(deps dependencies) *cobra.Command {
	var o sandboxOptions
	cmd := &cobra.Command{
		Use:   "reload [flags] [ID...]",
		Short: "Apply the policy file's network settings to running sandboxes",
		Long: `Apply the policy file's network settings, secrets and http rules to the given
sandboxes, or to all. Each reads the file that it was admitted under, and keeps
what bulkhead network allow and revoke did. A reload never loosens a sandbox's
egress mode.` + idHelp + `

Exit status: 0 all was applied, 1 something was not, 2 an invalid policy or any other error.`,
		Example: `  bulkhead policy reload
  bulkhead policy reload agent`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, ids []string) error {
			return runReload(cmd, deps, &o, ids)
		},
	}
	o.addFlags(cmd)
	return cmd
}

func runReload(cmd *cobra.Command, deps dependencies, o *sandboxOptions, ids []string) error {
	containers, err := listContainers(deps.dirs)
	if err != nil {
		return err
	}
	sandboxes, err := containers.findAll(o.namespace, ids)
	if err != nil {
		return err
	}
	reports := reloadAll(sandboxes)

	if o.json {
		if err := printJSON(cmd.OutOrStdout(), reports); err != nil {
			return err
		}
	} else if len(reports) == 0 {
		fmt.Fprintln(cmd.OutOrStdout(), "no sandbox is running")
	}
	var status exitStatus
	for i, report := range reports {
		if !o.json {
			report.print(cmd, sandboxes[i])
		}
		status = max(status, report.status())
	}

	if len(ids) == 0 && containers.unreadable != nil {
		return containers.unreadable
	}
	if status != 0 {
		return status
	}
	return nil
}

// findAll returns the sandboxes that the IDs stand for, each once. With no IDs, it returns all that have not stopped.
func (l containerList) findAll(namespace string, ids []string) ([]sandboxRef, error) {
	var sandboxes []sandboxRef
	add := func(sandbox sandboxRef) {
		if !slices.Contains(sandboxes, sandbox) {
			sandboxes = append(sandboxes, sandbox)
		}
	}

	for _, id := range ids {
		sandbox, err := l.find(namespace, id)
		if err != nil {
			return nil, err
		}
		add(sandbox)
	}
	if len(ids) > 0 {
		return sandboxes, nil
	}

	for _, r := range l.records {
		sandbox, found := l.sandboxOf(r)
		if found && r.Status != state.Stopped && cmp.Or(namespace, r.Namespace) == r.Namespace {
			add(sandbox)
		}
	}
	return sandboxes, nil
}

// reloadReport is one element of the output of policy reload --json.
type reloadReport struct {
	Namespace string   `json:"namespace"`
	ID        string   `json:"id"`
	Changed   bool     `json:"changed"`
	Ended     int      `json:"ended"`
	Notes     []string `json:"notes"`
	Skipped   []string `json:"skipped"`
	Error     string   `json:"error,omitempty"`
}

func reloadAll(sandboxes []sandboxRef) []reloadReport {
	reports := make([]reloadReport, len(sandboxes))
	slots := make(chan struct{}, parallelReloads)
	var group sync.WaitGroup
	for i, sandbox := range sandboxes {
		slots <- struct{}{}
		group.Go(func() {
			reports[i] = reloadOne(sandbox)
			<-slots
		})
	}
	group.Wait()
	return reports
}

func reloadOne(sandbox sandboxRef) reloadReport {
	outcome, err := sandbox.change(control.Request{Reload: true})
	report := reloadReport{
		Namespace: sandbox.Namespace,
		ID:        sandbox.ID,
		Changed:   outcome.Changed,
		Ended:     outcome.Ended,
		Notes:     orEmpty(outcome.Notes),
		Skipped:   orEmpty(outcome.Skipped),
	}
	if refusal, ok := errors.AsType[control.Refusal](err); ok {
		report.Skipped = append(report.Skipped, refusal.Error())
	} else if err != nil {
		report.Error = err.Error()
	}
	return report
}

func (r reloadReport) status() exitStatus {
	switch {
	case r.Error != "":
		return statusError
	case len(r.Skipped) > 0:
		return statusRejected
	default:
		return 0
	}
}

func (r reloadReport) print(cmd *cobra.Command, sandbox sandboxRef) {
	w := cmd.OutOrStdout()
	switch {
	case r.Error != "":
		cmd.PrintErrf("bulkhead: %s: %s\n", sandbox, printableLines(r.Error))
	case r.Changed:
		fmt.Fprintf(w, "%s: reloaded, and %s\n", sandbox, describeEnded(r.Ended))
	default:
		fmt.Fprintf(w, "%s: unchanged\n", sandbox)
	}
	for _, note := range r.Notes {
		fmt.Fprintln(w, "  note:", printable(note))
	}
	for _, skipped := range r.Skipped {
		fmt.Fprintln(w, "  not applied:", printable(skipped))
	}
}
