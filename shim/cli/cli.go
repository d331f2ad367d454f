// Package cli is the bulkhead command.
package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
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
// SIGINT, SIGTERM and SIGHUP end the process.
func Main(all ...backends.Backend) int {
	return untilSignal(func(ctx context.Context, signals signalHandling) int {
		return run(ctx, os.Args[1:], os.Stdout, os.Stderr, all, signals)
	})
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer, all []backends.Backend, signals signalHandling) int {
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
	root.AddCommand(checkCommand(all, signals), doctorCommand(all, signals), policyCommand(), psCommand(),
		auditCommand(signals), installCommand(signals))
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.SetFlagErrorFunc(usageError)
	err := root.ExecuteContext(ctx)
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if errors.Is(err, context.Canceled) {
		return statusBadCall // a signal is about to end the process
	}
	if err != nil {
		fmt.Fprintln(stderr, "bulkhead:", printableLines(strings.TrimSpace(err.Error())))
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
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	_, err := w.Write(audit.EscapeJSON(text.Bytes()))
	return err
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
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return strings.Map(printableRune, s)
		}
	}
	return s
}

// printableLines is printable for text that has lines and indents of its own.
func printableLines(s string) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' || r == '\t' {
			return r
		}
		return printableRune(r)
	}, s)
}

func printableRune(r rune) rune {
	if !unicode.IsPrint(r) {
		return '?'
	}
	return r
}
