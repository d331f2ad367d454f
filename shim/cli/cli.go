// Package cli implements the bulkhead command: it parses the flags of each subcommand, calls the package that does
// the work, and formats the result.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// The exit statuses other than 0.
const (
	// statusRejected means that check refused the spec, that doctor found a problem, that a destination is blocked, or
	// that a sandbox did not take a change.
	statusRejected = 1
	// statusError means that the arguments are wrong, or that an input is unreadable or invalid.
	statusError = 2
)

// exitStatus is the error of a command that has already printed why it failed.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// dependencies is what Main passes to the subcommands.
type dependencies struct {
	backends []backends.Backend
	dirs     backends.Dirs
	signals  signalHandler
}

// Main runs the bulkhead command with the given backends, and returns its exit status.
// SIGINT, SIGTERM and SIGHUP terminate the process.
func Main(all ...backends.Backend) int {
	return runUntilSignal(func(ctx context.Context, signals signalHandler) int {
		deps := dependencies{backends: all, dirs: backends.DefaultDirs(), signals: signals}
		return run(ctx, os.Args[1:], os.Stdout, os.Stderr, deps)
	})
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer, deps dependencies) int {
	root := rootCommand(deps)
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	// Only a signal cancels the context, and it is about to terminate the process, so it needs no message.
	if !errors.Is(err, context.Canceled) {
		fmt.Fprintln(stderr, "bulkhead:", printableLines(strings.TrimSpace(err.Error())))
	}
	return statusError
}

func rootCommand(deps dependencies) *cobra.Command {
	root := &cobra.Command{
		Use:   "bulkhead",
		Short: "Install the bulkhead runtime, check specs and policies, and see what it did on this host",
		Example: `  bulkhead doctor
  bulkhead check --offline config.json
  bulkhead audit --event refuse`,
		Version:       invocation.Version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	policyCmd := policyCommand(deps)
	policyCmd.AddCommand(policyReloadCommand(deps))
	root.AddCommand(
		auditCommand(deps),
		checkCommand(deps),
		checkpointCommand(deps),
		doctorCommand(deps),
		exporterCommand(deps),
		installCommand(deps),
		networkCommand(deps),
		policyCmd,
		psCommand(deps),
		wasmLayerCommand(),
	)
	root.SetFlagErrorFunc(usageError)
	return root
}

func usageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w\nUsage: %s\nSee %s --help", err, cmd.UseLine(), cmd.CommandPath())
}

// withUsage adds the command's usage line to the errors of an argument validator.
func withUsage(validate cobra.PositionalArgs) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if err := validate(cmd, args); err != nil {
			return usageError(cmd, err)
		}
		return nil
	}
}

func addPolicyFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "policy", "",
		"policy `FILE` (default: $BULKHEAD_POLICY, /etc/bulkhead/policy.toml or the built-in policy)")
	_ = cmd.MarkFlagFilename("policy", "toml") // It fails only for an unknown flag.
}

// completeFlag makes shell completion offer a fixed list of values for a flag.
func completeFlag(cmd *cobra.Command, flag string, values ...string) {
	complete := cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)
	_ = cmd.RegisterFlagCompletionFunc(flag, complete) // It fails only for an unknown or repeated flag.
}
