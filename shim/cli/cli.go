// Package cli is the bulkhead command.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// The exit statuses, besides 0.
const (
	// statusNo is a refusal, or a problem that doctor found.
	statusNo = 1
	// statusBadCall is a bad call, or input that cannot be read.
	statusBadCall = 2
)

// exitStatus ends a command that has already said why.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// Main runs the bulkhead command with the given backends, and returns its exit status.
func Main(all ...backends.Backend) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return run(ctx, os.Args[1:], os.Stdout, os.Stderr, all)
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer, all []backends.Backend) int {
	root := &cobra.Command{
		Use:   "bulkhead",
		Short: "Install the bulkhead runtime, check specs and policies, and see what it did on this node",
		Example: `  bulkhead doctor
  bulkhead check --offline config.json
  bulkhead audit --event refuse`,
		Version:       invocation.Version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(checkCommand(all), doctorCommand(all), policyCommand(), psCommand(), auditCommand(), installCommand())
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.SetFlagErrorFunc(usageError)
	err := root.ExecuteContext(ctx)
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if err != nil {
		fmt.Fprintln(stderr, "bulkhead:", strings.TrimSpace(err.Error()))
		return statusBadCall
	}
	return 0
}

func usageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w\nUsage: %s\nSee %s --help", err, cmd.UseLine(), cmd.CommandPath())
}

// withUsage shows how to call a command when its arguments are wrong.
func withUsage(check cobra.PositionalArgs) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if err := check(cmd, args); err != nil {
			return usageError(cmd, err)
		}
		return nil
	}
}

func policyFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVar(path, "policy", "", "policy `FILE` (default: $BULKHEAD_POLICY, /etc/bulkhead/policy.toml or the built-in policy)")
	_ = cmd.MarkFlagFilename("policy", "toml")
}

func printJSON[T any](w io.Writer, v T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}

// orEmpty makes a list print as [] and not null.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

// printable keeps a workload's text from moving the cursor or starting a line.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, s)
}
