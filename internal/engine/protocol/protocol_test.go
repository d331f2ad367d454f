package protocol

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// A shim that outlives an upgrade sends its own release's config to the new launcher. So the sample must never change.
func TestTheConfigOfVersion1DecodesWhole(t *testing.T) {
	sample, err := os.ReadFile("testdata/config-1.json")
	require.NoError(t, err)
	config, err := Launcher.DecodeConfig(sample)
	require.NoError(t, err)
	encoded, err := Launcher.EncodeConfig(config)
	require.NoError(t, err)
	require.JSONEq(t, string(sample), string(encoded))
}
