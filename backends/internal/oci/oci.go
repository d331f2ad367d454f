// Package oci holds what the backends share in their use of the OCI runtime spec: finding a runtime's program, giving
// it a spec, a root file system and stdio, reading its errors, and running hooks where there is no runtime to do that.
package oci

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Find returns the path of a backend's program, or else a problem that ends with installHint.
//
// If the policy sets a path, only that is tried. Otherwise Find looks for name on PATH, and then in fallbackDirs.
func Find(settings policy.Backend, name, installHint string, fallbackDirs ...string) (program, problem string) {
	if settings.Path != "" {
		if _, err := exec.LookPath(settings.Path); err != nil {
			return "", fmt.Sprintf("%s is not a program; correct backends.%s.path in the policy, or %s",
				settings.Path, settings.Name, installHint)
		}
		return settings.Path, ""
	}

	candidates := []string{name}
	for _, dir := range fallbackDirs {
		candidates = append(candidates, filepath.Join(dir, name))
	}
	for _, candidate := range candidates {
		if program, err := exec.LookPath(candidate); err == nil {
			return program, ""
		}
	}
	return "", fmt.Sprintf("%s is not on containerd's PATH; %s", name, installHint)
}

// WriteSpec replaces the bundle's config.json. The runtime then reads the spec that was admitted, and not the client's
// bytes, which its own parser might understand differently.
func WriteSpec(bundle string, spec *specs.Spec) error {
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bundle, "config.json"), data, 0o600)
}
