package wire

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// A pod that outlives an upgrade keeps its agent, and a node may keep a guest of its own making.
func TestVersion1OpensWhole(t *testing.T) {
	require.Equal(t, "bulkhead.agent.v1", Service)
	stored, err := os.ReadFile("testdata/v1.json")
	require.NoError(t, err)
	var messages struct {
		SetUp  Machine
		Run    Container
		Exec   Process
		Signal Signalling
		Resize Size
		Freeze Freezing
		Update Resources
		Dial   Connection
		Stats  Usage
		Wait   Exit
	}
	require.NoError(t, json.Unmarshal(stored, &messages))
	again, err := json.Marshal(messages)
	require.NoError(t, err)
	require.JSONEq(t, string(stored), string(again))
}
