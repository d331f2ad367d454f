package cli

import (
	"github.com/spf13/cobra"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/wasmlayer"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/wasmlayer/reader"
)

// wasmLayerCommand is a helper of the shim's. It is in this program because the shim links no gRPC client.
func wasmLayerCommand() *cobra.Command {
	return &cobra.Command{
		Use:    wasmlayer.Subcommand,
		Short:  "Copy a container's Wasm layer out of containerd. Only the shim runs this.",
		Hidden: true,
		Args:   withUsage(cobra.NoArgs),
		RunE:   func(cmd *cobra.Command, _ []string) error { return reader.Serve(cmd.Context()) },
	}
}
