package front

import (
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// These are field numbers in containerd's BootstrapParams message.
const (
	instanceIDField   = 1
	namespaceField    = 2
	logLevelField     = 3
	ttrpcAddressField = 5
	socketDirField    = 9
)

// bootstrapParams is the part of containerd's BootstrapParams that the front needs.
type bootstrapParams struct {
	ttrpcAddress string
	socketDir    string
	debug        bool
}

// parseBootstrap decodes the BootstrapParams that containerd 2.3 and later write to the start action's stdin, and
// reports whether input is such a message. Earlier versions write the runtime options or nothing. Protobuf does not
// say which message it holds, so the test is that this container's ID and namespace are in the right fields.
func parseBootstrap(input []byte, flags *invocation.Flags) (params bootstrapParams, ok bool) {
	stringFields := map[protowire.Number]string{}
	for len(input) > 0 {
		number, wireType, size := protowire.ConsumeField(input)
		if size < 0 {
			return bootstrapParams{}, false
		}
		_, _, tagSize := protowire.ConsumeTag(input)
		value := input[tagSize:size]
		input = input[size:]

		switch {
		case wireType == protowire.BytesType:
			stringFields[number], _ = protowire.ConsumeString(value)
		case wireType == protowire.VarintType && number == logLevelField:
			level, _ := protowire.ConsumeVarint(value)
			params.debug = int32(level) < 0 //nolint:gosec // An enum is an int32. Debug and trace are negative.
		}
	}

	if stringFields[instanceIDField] != flags.ID || stringFields[namespaceField] != flags.Namespace {
		return bootstrapParams{}, false
	}
	params.ttrpcAddress = stringFields[ttrpcAddressField]
	params.socketDir = stringFields[socketDirField]
	return params, true
}
