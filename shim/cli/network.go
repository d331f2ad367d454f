package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

// idHelp ends the help of each command that takes a running sandbox.
const idHelp = `

ID is a container's or a pod's ID, a unique prefix of one, or its name.`

func networkCommand(deps dependencies) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "network COMMAND",
		Short: "Show, test and change the egress rules of a running sandbox",
		Args:  withUsage(cobra.NoArgs),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return usageError(cmd, errors.New("name a command: show, allow, revoke, check or presets"))
		},
	}
	cmd.AddCommand(
		networkShowCommand(deps),
		networkAllowCommand(deps),
		networkRevokeCommand(deps),
		networkCheckCommand(deps),
		networkPresetsCommand(),
	)
	return cmd
}

func networkPresetsCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "presets [flags]",
		Short:             "Print the lists that network.presets can name",
		Example:           "  bulkhead network presets",
		Args:              withUsage(cobra.NoArgs),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			presets := listPresets()
			if asJSON {
				return printJSON(cmd.OutOrStdout(), presets)
			}
			for _, preset := range presets {
				fmt.Fprintln(cmd.OutOrStdout(), preset.Name)
				for _, entry := range preset.Entries {
					fmt.Fprintln(cmd.OutOrStdout(), "  "+entry)
				}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// presetEntry is one element of the output of network presets --json.
type presetEntry struct {
	Name    string   `json:"name"`
	Entries []string `json:"entries"`
}

func listPresets() []presetEntry {
	var presets []presetEntry
	for _, preset := range policy.Presets() {
		presets = append(presets, presetEntry{Name: preset.Name, Entries: formatDestinations(preset.Entries)})
	}
	return presets
}

func formatDestinations(destinations []policy.Destination) []string {
	texts := make([]string, len(destinations))
	for i, destination := range destinations {
		texts[i] = control.FormatDestination(destination)
	}
	return texts
}
