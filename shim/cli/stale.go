package cli

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// policyFiles compares sandboxes with their policy files. It reads each file once, and calls no shim.
type policyFiles struct {
	backends []backends.Backend
	// loaded holds each policy by its path. That of a file which cannot be used is the zero value.
	loaded map[string]admission.Policy
}

func newPolicyFiles(all []backends.Backend) *policyFiles {
	return &policyFiles{backends: all, loaded: map[string]admission.Policy{}}
}

// isStale reports whether the sandbox's profile, or the rules that chose it, differ from those in its policy file. They do
// if the file is missing or invalid. A sandbox of an earlier release has nothing to compare.
func (f *policyFiles) isStale(sandbox sandboxRef) bool {
	if sandbox.PolicyDigest == "" {
		return false
	}
	if sandbox.Policy == "" {
		// It has the built-in policy, which a file at the default path replaces.
		_, err := os.Lstat(admission.DefaultPolicyPath)
		return err == nil
	}

	current, known := f.loaded[sandbox.Policy]
	if !known {
		current, _ = admission.LoadPolicy(sandbox.Policy, f.backends)
		f.loaded[sandbox.Policy] = current
	}
	return current.Policy == nil || current.ProfileDigest(sandbox.Profile) != sandbox.PolicyDigest
}
