package protocol

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
)

// testdata/first-release holds the exact bytes that a shim of the first release sends to its helpers, and
// testdata/current those that this release sends. The tests of packages vmm and files run the helpers on them.

func readSample(t *testing.T, name string) []byte {
	sample, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	return sample
}

// assertDecodesWhole checks that no field of a sample is lost, renamed or changed when it is decoded.
func assertDecodesWhole[Config any](t *testing.T, declared ipc.Protocol[Config, Empty], name string) {
	sample := readSample(t, name)
	config, err := declared.DecodeConfig(sample)
	require.NoError(t, err, name)
	encoded, err := json.Marshal(config)
	require.NoError(t, err, name)
	assert.Equal(t, strings.TrimSpace(string(sample)), string(encoded), name)
}

// assertRoundTrips checks that a sample is exactly what this release encodes.
func assertRoundTrips[Config any](t *testing.T, declared ipc.Protocol[Config, Empty], name string) {
	sample := readSample(t, name)
	config, err := declared.DecodeConfig(sample)
	require.NoError(t, err, name)
	encoded, err := declared.EncodeConfig(config)
	require.NoError(t, err, name)
	assert.Equal(t, string(sample), string(encoded), name)
}

func TestTheFirstReleasesConfigsDecodeWhole(t *testing.T) {
	assertDecodesWhole(t, VMMJail, "first-release/vmm-jail.json")
	assertDecodesWhole(t, VMMBoot, "first-release/vmm-boot.json")
	assertDecodesWhole(t, VMMBoot, "first-release/vmm-restore.json")

	// For a snapshot, that release sends a BootConfig of zero values, which means nothing.
	_, err := VMMSnapshot.DecodeConfig(readSample(t, "first-release/vmm-snapshot.json"))
	assert.NoError(t, err)
}

func TestThisReleasesConfigsKeepTheirFormat(t *testing.T) {
	assertRoundTrips(t, VMMJail, "current/vmm-jail.json")
	assertRoundTrips(t, VMMBoot, "current/vmm-boot.json")
	assertRoundTrips(t, VMMBoot, "current/vmm-restore.json")
	assertRoundTrips(t, VMMSnapshot, "current/vmm-snapshot.json")
	assertRoundTrips(t, FileServer, "current/files.json")
}
