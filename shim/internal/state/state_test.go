package state

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

func TestVersion1RecordRoundTrips(t *testing.T) {
	stored, err := os.ReadFile("testdata/v1/bulkhead.json")
	require.NoError(t, err)
	r, err := NewStore(backends.Dirs{Run: t.TempDir()}).Load("testdata/v1")
	require.NoError(t, err)
	again, err := json.Marshal(r)
	require.NoError(t, err)
	assert.JSONEq(t, string(stored), string(again))
}

func TestLoadRejectsALaterFormat(t *testing.T) {
	bundle := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(bundle, "bulkhead.json"), []byte(`{"version":2}`), 0o600))
	_, err := NewStore(backends.Dirs{Run: t.TempDir()}).Load(bundle)
	assert.ErrorContains(t, err, "from a later bulkhead")
}

func TestAReusedPIDIsAnotherProcess(t *testing.T) {
	self := proc.Identify(os.Getpid())
	assert.True(t, self.Alive())
	self.Started++
	assert.False(t, self.Alive())
}
