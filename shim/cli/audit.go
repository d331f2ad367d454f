package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/gate"
)

type auditOptions struct {
	policy, file                    string
	id, namespace, profile, backend string
	check                           string
	events                          []string
	since                           time.Duration
	follow, json, allowList         bool
}

var auditEvents = []string{audit.Admit, audit.Refuse, audit.Exit, audit.ExecExit, audit.Egress,
	policy.EventExec, policy.EventConnect, policy.EventWrite, audit.Threshold, audit.Dropped}

func auditCommand() *cobra.Command {
	var o auditOptions
	cmd := &cobra.Command{
		Use:   "audit [flags] [ID]",
		Short: "Show the audit log",
		Long: `Show the audit log: all of it, or the story of one container or pod. The start
of an ID is enough. With --follow, --event or --json, each record is shown.`,
		Example: `  bulkhead audit web
  bulkhead audit --event refuse --since 1h
  bulkhead audit --allow-list trial
  bulkhead audit --follow --json --namespace k8s.io`,
		Args:              withUsage(cobra.MaximumNArgs(1)),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			o.id = strings.Join(args, "")
			return o.show(cmd)
		},
	}
	policyFlag(cmd, &o.policy)
	flags := cmd.Flags()
	flags.StringVar(&o.file, "file", "", "log `FILE` (default: the policy's audit.path)")
	flags.StringVarP(&o.namespace, "namespace", "n", "", "only this containerd namespace `NAME`")
	flags.StringVar(&o.profile, "profile", "", "only this profile `NAME`")
	flags.StringVar(&o.backend, "backend", "", "only this backend `NAME`")
	flags.StringVar(&o.check, "check", "", "only records in which this check `ID` refused or was waived")
	flags.StringSliceVar(&o.events, "event", nil, "only these `EVENTS`: "+strings.Join(auditEvents, ", "))
	flags.DurationVar(&o.since, "since", 0, "only the last `DURATION`, such as 10m")
	flags.BoolVarP(&o.follow, "follow", "f", false, "keep showing new records, through rotation too")
	flags.BoolVar(&o.json, "json", false, "print the records as they are stored")
	flags.BoolVar(&o.allowList, "allow-list", false, "print the network.allow that the egress records call for")
	cmd.MarkFlagsMutuallyExclusive("allow-list", "follow")
	_ = cmd.RegisterFlagCompletionFunc("event", cobra.FixedCompletions(auditEvents, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (o *auditOptions) show(cmd *cobra.Command) error {
	for _, event := range o.events {
		if !slices.Contains(auditEvents, event) {
			return fmt.Errorf("there is no event %s; use %s", event, strings.Join(auditEvents, ", "))
		}
	}
	if o.file == "" {
		o.file = policy.DefaultAuditPath
		if path := gate.PolicyPath(o.policy); path != "" {
			loaded, _, err := gate.ReadPolicy(path)
			if err != nil {
				return fmt.Errorf("%w; or name the log with --file", err)
			}
			o.file = loaded.AuditPath()
		}
	}
	var oldest time.Time
	if o.since > 0 {
		oldest = time.Now().Add(-o.since)
	}
	line := 0
	var needed allowList
	var told stories
	err := audit.Read(cmd.Context(), o.file, o.follow, func(e audit.Entry) (err error) {
		switch line++; {
		case e.Damaged:
			cmd.PrintErrf("bulkhead: skipped line %d of %s, which is not a record\n", line, o.file)
		case e.Time.Before(oldest) || !o.matches(e.Record):
		case o.allowList:
			needed.add(e.Attempt)
		case o.json:
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s\n", e.Line)
		case o.id != "" && !o.follow && len(o.events) == 0:
			told.add(e.Record)
		default:
			err = printRecord(cmd.OutOrStdout(), e.Record)
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("there is no audit log at %s yet; run a container, or name the log with --file", o.file)
	}
	if err == nil && o.allowList {
		return needed.print(cmd, o.json)
	}
	return errors.Join(err, told.print(cmd.OutOrStdout()))
}

func (o *auditOptions) matches(r audit.Record) bool {
	equal := func(want, got string) bool { return want == "" || want == got }
	return (strings.HasPrefix(r.ID, o.id) || strings.HasPrefix(r.Pod, o.id)) &&
		equal(o.namespace, r.Namespace) && equal(o.profile, r.Profile) && equal(o.backend, r.Backend) &&
		(len(o.events) == 0 || slices.Contains(o.events, r.Event)) &&
		(o.check == "" || slices.ContainsFunc(slices.Concat(r.Violations, r.Waived), func(v policy.Violation) bool { return v.Check == o.check }))
}

func printRecord(w io.Writer, r audit.Record) error {
	summary := strings.TrimSpace(r.Request + " " + r.Program)
	if r.Request == "create" && r.Profile != "" {
		summary += ": profile " + r.Profile
		if r.Rule != "" {
			summary += " by the rule '" + r.Rule + "'"
		}
		if r.Event == audit.Admit {
			summary += ", on " + r.Backend + " with egress " + r.Egress
		}
	}
	if r.ExitCode != nil {
		summary = strings.TrimSuffix(fmt.Sprintf("code %d, %s", *r.ExitCode, r.Reason), ", ")
	}
	if r.Request == "" && r.ExitCode == nil {
		summary = describeEvent(r)
	}
	if r.PeakMemory > 0 {
		summary += fmt.Sprintf("; it used at most %s of memory, and %.2f s of CPU", units.BytesSize(float64(r.PeakMemory)), r.CPUSeconds)
	}
	name := r.Namespace + "/" + shortID(r.ID)
	if r.ExecID != "" {
		name += "/" + shortID(r.ExecID)
	}
	lines := []string{fmt.Sprintf("%s  %-9s  %s  %s", r.Time.Local().Format(time.DateTime), r.Event, name, summary)}
	detail := func(format string, args ...any) { lines = append(lines, "    "+fmt.Sprintf(format, args...)) }
	for _, v := range r.Violations {
		detail("[%s]: %s", v.Check, v.Message)
	}
	if len(r.Traits) > 0 {
		detail("traits %s", strings.Join(r.Traits, ", "))
	}
	for _, p := range r.PassedOver {
		if r.Event == audit.Admit {
			detail("passed over %s: %s", p.Backend, p.Reason)
		}
	}
	for _, v := range r.Waived {
		detail("waived [%s]: %s", v.Check, v.Message)
	}
	for _, change := range r.Changes {
		detail("%s", change)
	}
	for _, line := range lines {
		if _, err := fmt.Fprintln(w, printable(line)); err != nil {
			return err
		}
	}
	return nil
}
