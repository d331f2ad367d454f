package solo

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/bulkhead-runtime/bulkhead/internal/proc"
)

// recordFile is the file in the bundle that identifies the runner, so that Destroy can kill it after a crash.
// The first release fixed its name.
const recordFile = "wasm.json"

// WriteRecord records a runner. It need not be atomic. It is called before the runner has its config, and
// until then the runner exits when the shim does.
func WriteRecord(bundle string, runner proc.Identity) error {
	data, err := json.Marshal(runner)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bundle, recordFile), data, 0o600)
}

// ReadRecord returns the runner that WriteRecord recorded.
func ReadRecord(bundle string) (proc.Identity, error) {
	data, err := os.ReadFile(filepath.Join(bundle, recordFile))
	if err != nil {
		return proc.Identity{}, err
	}
	var runner proc.Identity
	err = json.Unmarshal(data, &runner)
	return runner, err
}
