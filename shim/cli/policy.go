package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

func policyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "policy COMMAND",
		Short: "Validate a policy, or print the built-in one",
		Args:  withUsage(cobra.NoArgs),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return usageError(cmd, errors.New("name a command: validate or default"))
		},
	}
	cmd.AddCommand(validateCommand(), &cobra.Command{
		Use:               "default",
		Short:             "Print the built-in policy, with comments",
		Example:           "  bulkhead policy default > /etc/bulkhead/policy.toml",
		Args:              withUsage(cobra.NoArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := io.WriteString(cmd.OutOrStdout(), policy.DefaultText)
			return err
		},
	})
	return cmd
}

// validateReport is the output of policy validate --json.
type validateReport struct {
	Valid    bool             `json:"valid"`
	Errors   []policy.Problem `json:"errors"`
	Warnings []policy.Problem `json:"warnings"`
}

func validateCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "validate [flags] FILE",
		Short: "Report a policy's errors, and what in it is probably not meant",
		Long: `Report a policy's errors, and what in it is probably not meant: rules that can
never match, and rules that let a workload's author choose a looser profile.

Exit status: 0 valid, with or without warnings; 2 invalid or unreadable.`,
		Example: "  bulkhead policy validate /etc/bulkhead/policy.toml",
		Args:    withUsage(cobra.ExactArgs(1)),
		RunE: func(cmd *cobra.Command, args []string) error {
			path := args[0]
			loaded, info, err := admission.ReadPolicy(path, nil)
			report := validateReport{Valid: err == nil, Errors: []policy.Problem{}, Warnings: []policy.Problem{}}
			if invalid, ok := errors.AsType[*policy.ParseError](err); ok {
				report.Errors = invalid.Problems
			} else if err != nil {
				return err
			} else {
				if err := admission.CheckOwner(path, info); err != nil && info.Mode().IsRegular() {
					report.Warnings = append(report.Warnings, policy.Problem{Line: 1, Message: "the shim would not use this file: " + err.Error()})
				}
				report.Warnings = append(report.Warnings, loaded.Warnings()...)
			}
			if asJSON {
				if err := printJSON(cmd.OutOrStdout(), report); err != nil {
					return err
				}
			} else {
				report.print(cmd, printable(path))
			}
			if !report.Valid {
				return exitStatus(statusBadCall)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func (r validateReport) print(cmd *cobra.Command, path string) {
	for _, p := range r.Errors {
		cmd.PrintErrf("%s, line %d: error: %s\n", path, p.Line, printable(p.Message))
	}
	for _, p := range r.Warnings {
		cmd.PrintErrf("%s, line %d: warning: %s\n", path, p.Line, printable(p.Message))
	}
	if r.Valid {
		fmt.Fprintln(cmd.OutOrStdout(), path, "is valid")
	}
}
