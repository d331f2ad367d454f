// Package oci holds what the backends share in their use of the OCI runtime spec: finding a runtime's program, giving
// it a root file system and stdio, reading its errors, and running hooks where there is no runtime to do that.
package oci

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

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

// PackagedDirs returns the directories in which an installation of bulkhead may have programs that are not its own.
func PackagedDirs() []string {
	self, err := os.Executable()
	if err != nil {
		return nil
	}
	return []string{filepath.Join(filepath.Dir(self), "..", "lib", "bulkhead")}
}
