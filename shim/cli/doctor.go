package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/doctor"
)

// doctorReport is the output of doctor --json.
type doctorReport struct {
	OK       bool             `json:"ok"`
	Findings []doctor.Finding `json:"findings"`
}

func doctorCommand(all []backends.Backend, signals signalHandling) *cobra.Command {
	options := doctor.Options{Backends: all, Dirs: backends.DefaultDirs()}
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor [flags]",
		Short: "Try each backend for real, check containerd's configuration, and print each fix",
		Long: `Run a container on each backend that the policy uses, check containerd's
configuration, look for what a crash left behind, and print the fix for each
problem. Programs are looked for on your PATH, so run it with containerd's.

Exit status: 0 no problems, with or without warnings; 1 problems; 2 bad call.`,
		Example: `  sudo bulkhead doctor
  sudo bulkhead doctor --fix
  sudo bulkhead doctor --containerd-config /var/lib/rancher/k3s/agent/etc/containerd/config.toml`,
		Args:              withUsage(cobra.NoArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// The trial containers must be removed.
			signals.waitForCommand(cleanupTimeout)
			report := doctorReport{OK: true, Findings: doctor.Examine(cmd.Context(), options)}
			if err := cmd.Context().Err(); err != nil {
				return err // the trials that it cut short are no findings
			}
			for _, f := range report.Findings {
				report.OK = report.OK && f.Status != doctor.Problem
				if asJSON {
					continue
				}
				cmd.Printf("%-8s %s: %s\n", f.Status, printable(f.Subject), printable(f.Message))
				if f.Fix != "" {
					fix := strings.ReplaceAll(printableLines(f.Fix), "\n", "\n"+strings.Repeat(" ", 14))
					fmt.Fprintf(cmd.OutOrStdout(), "%8s fix: %s\n", "", fix)
				}
			}
			if asJSON {
				if err := printJSON(cmd.OutOrStdout(), report); err != nil {
					return err
				}
			}
			if !report.OK {
				return exitStatus(statusNo)
			}
			return nil
		},
	}
	policyFlag(cmd, &options.Policy)
	cmd.Flags().StringVar(&options.ContainerdConfig, "containerd-config", ctdconfig.DefaultPath, "containerd's configuration `FILE`")
	cmd.Flags().BoolVar(&options.Fix, "fix", false, "remove what a crash or a power cut left behind")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
