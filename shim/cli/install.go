package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/install"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

type installOptions struct {
	install.Options
	dryRun, uninstall, restart, json bool
}

func installCommand(signals signalHandling) *cobra.Command {
	o := installOptions{Options: install.Options{Policy: admission.DefaultPolicyPath}}
	cmd := &cobra.Command{
		Use:   "install [flags]",
		Short: "Put bulkhead on this node, and register it with containerd",
		Long: `Copy bulkhead's programs from beside this one, write a starting policy unless
there is one, and register the runtime in containerd's configuration. Your own
lines there stay as they are. Run it again to upgrade.`,
		Example: `  bulkhead install --dry-run
  bulkhead install --class agent --restart
  bulkhead install --uninstall`,
		Args: withUsage(cobra.NoArgs),
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd, signals) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.Prefix, "prefix", "", "install under `FOLDER`, whose bin is on containerd's PATH (default: /usr/local, or /usr for a package)")
	flags.StringVar(&o.ContainerdConfig, "containerd-config", ctdconfig.DefaultPath, "containerd's configuration `FILE`")
	flags.StringSliceVar(&o.Classes, "class", nil, "also register bulkhead-`NAME`, for a RuntimeClass that a rule matches by runtime")
	flags.BoolVar(&o.dryRun, "dry-run", false, "show what would change")
	flags.BoolVar(&o.uninstall, "uninstall", false, "undo it all, but keep the policy and the audit log")
	flags.BoolVar(&o.restart, "restart", false, "restart containerd through systemd, if its configuration changed")
	flags.BoolVar(&o.json, "json", false, "print the changes as JSON")
	return cmd
}

func (o *installOptions) plan() (*install.Plan, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	o.Source = filepath.Dir(self)
	// What is in /usr/bin is a package manager's.
	const packaged = "/usr"
	if o.Prefix == "" && o.Source == packaged+"/bin" {
		o.Prefix, o.KeepPrograms = packaged, true
	} else if o.Prefix == "" {
		o.Prefix = "/usr/local"
	}
	if o.ContainerdConfig, err = filepath.Abs(o.ContainerdConfig); err != nil {
		return nil, err
	}
	if !o.uninstall {
		return install.Install(o.Options)
	}
	if running, _ := state.NewStore(backends.DefaultDirs()).List(); len(running) > 0 && !o.dryRun {
		return nil, fmt.Errorf("%d containers still need bulkhead to clean up after them; see bulkhead ps, and remove them first", len(running))
	}
	return install.Uninstall(o.Options)
}

func (o *installOptions) run(cmd *cobra.Command, signals signalHandling) error {
	plan, err := o.plan()
	if err != nil {
		return err
	}
	// Once it has begun, the plan is carried out whole.
	signals.waitForCommand(installTimeout)
	var report strings.Builder
	for _, step := range plan.Steps {
		if o.dryRun {
			report.WriteString("would ")
		} else if err := step.Do(); err != nil {
			return fmt.Errorf("%s%s %s: %w; run it as root", report.String(), step.Action, step.Path, err)
		}
		fmt.Fprintln(&report, step.Action, step.Path)
		for line := range strings.Lines(step.Adds) {
			report.WriteString("    " + line)
		}
	}
	switch {
	case len(plan.Steps) == 0:
		plan.Notes = append(plan.Notes, "There is nothing to change.")
	case plan.Restart && o.restart && !o.dryRun && cmd.Context().Err() == nil:
		if output, err := exec.CommandContext(cmd.Context(), "systemctl", "restart", "containerd").CombinedOutput(); err != nil {
			return fmt.Errorf("%ssystemctl restart containerd: %w: %s", report.String(), err, output)
		}
		plan.Restart, plan.Notes = false, append(plan.Notes, "containerd has been restarted.")
	case plan.Restart && !o.dryRun:
		plan.Notes = append(plan.Notes, "Kubernetes sees the change once containerd is restarted: systemctl restart containerd. Other clients need no restart.")
	}
	if plan.Steps, plan.Notes = orEmpty(plan.Steps), orEmpty(plan.Notes); o.json {
		return printJSON(cmd.OutOrStdout(), plan)
	}
	for _, note := range plan.Notes {
		fmt.Fprintln(&report, note)
	}
	_, err = fmt.Fprint(cmd.OutOrStdout(), printableLines(report.String()))
	return err
}
