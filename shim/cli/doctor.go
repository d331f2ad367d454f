package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/doctor"
)

type doctorOptions struct {
	doctor.Options
	json bool
}

func doctorCommand(deps dependencies) *cobra.Command {
	o := doctorOptions{Options: doctor.Options{Backends: deps.backends, Dirs: deps.dirs}}
	cmd := &cobra.Command{
		Use:   "doctor [flags]",
		Short: "Test each backend and containerd's configuration, and print how to fix each problem",
		Long: `Run a test container on each backend that the policy uses, check containerd's
configuration, look for state that a crash left behind, and print the fix for
each problem. Programs are looked up on your PATH, so use the same PATH as
containerd.

Exit status: 0 no problems (warnings are allowed), 1 problems, 2 wrong arguments.`,
		Example: `  sudo bulkhead doctor
  sudo bulkhead doctor --fix
  sudo bulkhead doctor --containerd-config /var/lib/rancher/k3s/agent/etc/containerd/config.toml`,
		Args:              withUsage(cobra.NoArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return o.run(cmd, deps)
		},
	}

	addPolicyFlag(cmd, &o.Policy)
	flags := cmd.Flags()
	flags.StringVar(&o.ContainerdConfig, "containerd-config", ctdconfig.DefaultPath, "containerd's configuration `FILE`")
	flags.BoolVar(&o.Fix, "fix", false, "remove what a crash or a power failure left behind")
	flags.BoolVar(&o.json, "json", false, "print JSON")
	return cmd
}

func (o *doctorOptions) run(cmd *cobra.Command, deps dependencies) error {
	// The test containers must be removed even after a signal.
	deps.signals.waitForCommand(cleanupTimeout)
	findings := doctor.Examine(cmd.Context(), o.Options)
	if err := cmd.Context().Err(); err != nil {
		return err // The findings would blame the backends for the tests that the signal interrupted.
	}

	isProblem := func(f doctor.Finding) bool { return f.Status == doctor.Problem }
	report := doctorReport{OK: !slices.ContainsFunc(findings, isProblem), Findings: findings}
	if o.json {
		if err := printJSON(cmd.OutOrStdout(), report); err != nil {
			return err
		}
	} else {
		report.print(cmd.OutOrStdout())
	}
	if !report.OK {
		return exitStatus(statusRejected)
	}
	return nil
}

// doctorReport is the output of doctor --json.
type doctorReport struct {
	OK       bool             `json:"ok"`
	Findings []doctor.Finding `json:"findings"`
}

func (r doctorReport) print(w io.Writer) {
	const fixLabel = "         fix: "
	continuation := "\n" + strings.Repeat(" ", len(fixLabel))
	for _, f := range r.Findings {
		fmt.Fprintf(w, "%-8s %s: %s\n", f.Status, printable(f.Subject), printable(f.Message))
		if f.Fix != "" {
			fmt.Fprintln(w, fixLabel+strings.ReplaceAll(printableLines(f.Fix), "\n", continuation))
		}
	}
}
