// Package bundle writes the spec in an OCI bundle, for both the shim and the backends.
package bundle

import (
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// WriteSpec replaces the config.json of the bundle in dir. A runtime then reads the spec that was admitted, and not the
// client's bytes, which its own parser might understand differently.
func WriteSpec(dir string, spec *specs.Spec) error {
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "config.json"), data, 0o600)
}
