package limits

import (
	"encoding/json"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestUpdatedChangesOnlyWhatTheUpdateSets(t *testing.T) {
	before := Limits{Memory: 100, MemoryAndSwap: 200, CPUQuota: 30, CPUPeriod: 40, Pids: 5}

	// The fields of each result are in the same order as above.
	for update, want := range map[string]Limits{
		`{}`: before,
		`{"memory": {"limit": 0, "swap": 0}, "cpu": {"quota": 0, "period": 0}, "pids": {}}`: before,
		`{"memory": {"limit": 300}}`:                         {300, 0, 30, 40, 5},
		`{"memory": {"limit": 300, "swap": 400}}`:            {300, 400, 30, 40, 5},
		`{"cpu": {"quota": -1}, "pids": {"limit": -1}}`:      {100, 200, -1, 40, -1},
		`{"unified": {"memory.max": "9", "cpu.max": "9"}}`:   {0, 0, 0, 0, 5},
		`{"unified": {"memory.swap.max": "9"}}`:              {100, 0, 30, 40, 5},
		`{"pids": {"limit": 7}, "unified": {"pids.max":""}}`: {100, 200, 30, 40, 0},
	} {
		var resources specs.LinuxResources
		require.NoError(t, json.Unmarshal([]byte(update), &resources))
		assert.Equal(t, want, before.Updated(&resources), update)
	}

	assert.Zero(t, Of(nil))
}
