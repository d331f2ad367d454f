package sandbox

import (
	"fmt"

	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// This file makes a sandbox's keys, and keeps its gateways supplied with them.

// newKeys returns nil if TLS is terminated for no host.
func newKeys(settings *policy.Network) (*secret.Keys, error) {
	if !settings.Intercepts() {
		return nil, nil //nolint:nilnil // Most sandboxes have no keys.
	}
	roots, err := admission.ReadRoots(settings.CAFile)
	if err != nil {
		return nil, err
	}
	authority, err := secret.NewAuthority()
	if err != nil {
		return nil, fmt.Errorf("the sandbox's CA cannot be made: %w", err)
	}
	return &secret.Keys{Authority: authority, Roots: roots}, nil
}
