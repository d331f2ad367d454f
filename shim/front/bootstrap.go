package front

import (
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// bootstrapParams is the part of containerd's BootstrapParams that the front needs.
type bootstrapParams struct {
	ttrpcAddress, socketDir string
	debug                   bool
}

// parseBootstrap reads what containerd 2.3 and later send to start. Earlier ones
// send the runtime options or nothing, which cannot name this very container.
func parseBootstrap(input []byte, flags *invocation.Flags) (params bootstrapParams, ok bool) {
	const idField, namespaceField, logLevelField, ttrpcAddressField, socketDirField = 1, 2, 3, 5, 9
	text := map[protowire.Number]string{}
	for len(input) > 0 {
		number, kind, size := protowire.ConsumeField(input)
		if size < 0 {
			return bootstrapParams{}, false
		}
		_, _, tagSize := protowire.ConsumeTag(input)
		if kind == protowire.BytesType {
			text[number], _ = protowire.ConsumeString(input[tagSize:])
		} else if kind == protowire.VarintType && number == logLevelField {
			level, _ := protowire.ConsumeVarint(input[tagSize:])
			params.debug = int32(level) < 0 //nolint:gosec // An enum is an int32; debug and trace are negative.
		}
		input = input[size:]
	}
	if text[idField] != flags.ID || text[namespaceField] != flags.Namespace {
		return bootstrapParams{}, false
	}
	params.ttrpcAddress, params.socketDir = text[ttrpcAddressField], text[socketDirField]
	return params, true
}
