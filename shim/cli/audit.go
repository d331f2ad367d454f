package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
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

func auditCommand(signals signalHandling) *cobra.Command {
	var o auditOptions
	cmd := &cobra.Command{
		Use:   "audit [flags] [ID]",
		Short: "Show the audit log",
		Long: `Show the audit log: all of it, or the story of one container or pod. The start
of an ID is enough. With --follow, --event or --json, each record is shown.
Rotated files beside the log are read too, compressed or not, oldest first.`,
		Example: `  bulkhead audit web
  bulkhead audit --event refuse --since 1h
  bulkhead audit --allow-list trial
  bulkhead audit --follow --json --namespace k8s.io`,
		Args:              withUsage(cobra.MaximumNArgs(1)),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			o.id = strings.Join(args, "")
			if o.follow {
				signals.endNormally()
			}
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
		if path := admission.PolicyPath(o.policy); path != "" {
			loaded, _, err := admission.ReadPolicy(path, nil)
			if err != nil {
				return fmt.Errorf("%w; or name the log with --file", err)
			}
			o.file = loaded.AuditPath()
		}
	}
	return o.read(cmd)
}

// auditOutput is where the records that match go.
type auditOutput struct {
	*auditOptions
	cmd    *cobra.Command
	stdout *bufio.Writer
	oldest time.Time

	needed  allowList
	stories stories
	text    []byte

	matched, unreadable bool
	damaged             int
}

// maxDamageReports is how many damaged lines are named one by one, unless the log is being followed.
const maxDamageReports = 20

func (o *auditOptions) read(cmd *cobra.Command) error {
	// Each record is garbage at once. This has the collector run seldom, and yet early when a line is huge.
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(60 << 20))

	stdout := bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10)
	out := &auditOutput{
		auditOptions: o, cmd: cmd, stdout: stdout,
		needed: allowList{entries: map[string]bool{}}, stories: stories{out: stdout, current: map[runKey]*story{}},
	}
	if o.since > 0 {
		out.oldest = time.Now().Add(-o.since)
	}
	query := audit.Query{
		Path: o.file, ID: o.id, Since: out.oldest, Follow: o.follow,
		Decompress: decompress, CaughtUp: stdout.Flush,
		Unreadable: func(err error) {
			out.unreadable = true
			out.warn("%v", err)
		},
	}
	err := query.Read(cmd.Context(), out.add)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("there is no audit log at %s yet; run a container, or name the log with --file", o.file)
	}
	if err != nil {
		_ = out.stories.printAll() // what could be read is still shown
		_ = stdout.Flush()
		return err
	}
	return out.finish()
}

func (out *auditOutput) warn(format string, args ...any) {
	_ = out.stdout.Flush() // the next write reports the error
	out.cmd.PrintErrln("bulkhead:", printable(fmt.Sprintf(format, args...)))
}

func (out *auditOutput) add(e *audit.Entry) error {
	if e.Damaged {
		out.damaged++
		if out.damaged <= maxDamageReports || out.follow {
			out.warn("skipped line %d of %s, which is not a record", e.Number, e.File)
		}
		return nil
	}
	r := &e.Record
	if e.Time.Before(out.oldest) || !out.matches(r) {
		return nil
	}
	if out.allowList {
		out.matched = out.needed.add(r) || out.matched
		return nil
	}
	out.matched = true
	if out.json {
		_, _ = out.stdout.Write(audit.EscapeJSON(e.Line)) // the next write reports the error
		return out.stdout.WriteByte('\n')
	}
	if len(e.Line) >= audit.MaxRecord {
		r = r.Abridged()
	}
	if out.id != "" && !out.follow && len(out.events) == 0 {
		return out.stories.add(r)
	}
	out.text = appendRecord(out.text[:0], r)
	_, err := out.stdout.Write(out.text)
	return err
}

func (out *auditOutput) finish() error {
	if err := out.stories.printAll(); err != nil {
		return err
	}
	if err := out.stdout.Flush(); err != nil || out.follow {
		return err
	}
	if more := out.damaged - maxDamageReports; more > 0 {
		out.warn("skipped %d more lines that are not records", more)
	}
	if !out.matched {
		what := "record"
		if out.allowList {
			what = "egress record"
		}
		if out.id != "" {
			what += " of " + out.id
		}
		out.warn("no %s matches in %s or its rotated files", what, out.file)
	}
	if out.allowList {
		if err := out.needed.print(out.cmd, out.json); err != nil {
			return err
		}
	}
	if out.unreadable {
		return exitStatus(statusBadCall)
	}
	return nil
}

func (o *auditOptions) matches(r *audit.Record) bool {
	equal := func(want, got string) bool { return want == "" || want == got }
	isCheck := func(v policy.Violation) bool { return v.Check == o.check }
	return (strings.HasPrefix(r.ID, o.id) || strings.HasPrefix(r.Pod, o.id)) &&
		equal(o.namespace, r.Namespace) && equal(o.profile, r.Profile) && equal(o.backend, r.Backend) &&
		(len(o.events) == 0 || slices.Contains(o.events, r.Event)) &&
		(o.check == "" || slices.ContainsFunc(r.Violations, isCheck) || slices.ContainsFunc(r.Waived, isCheck))
}
