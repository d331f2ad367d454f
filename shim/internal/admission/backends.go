package admission

import (
	"context"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// FindBackend returns the implementation of a policy's backend, or nil if this program has none. external is true if
// the policy gives that name to another shim.
func FindBackend(all []backends.Backend, name string, external bool) backends.Backend {
	if external {
		name = backends.External
	}
	for _, backend := range all {
		if backend.Name() == name {
			return backend
		}
	}
	return nil
}

// Probe finds a backend's program, and reports whether the backend works on this host.
func Probe(ctx context.Context, all []backends.Backend, settings policy.Backend) (string, policy.BackendStatus) {
	backend := FindBackend(all, settings.Name, settings.Shim != "")
	if backend == nil {
		const problem = "this release of bulkhead does not have that backend; use gvisor, firecracker or runc"
		return "", policy.BackendStatus{Problem: problem}
	}
	return backend.Probe(ctx, settings)
}

// declarations returns what the backends say about themselves, for the policy's parser.
func declarations(all []backends.Backend) []policy.Declaration {
	var declared []policy.Declaration
	for _, backend := range all {
		if declarer, ok := backend.(backends.Declarer); ok {
			declaration := declarer.Declare()
			declaration.Name = backend.Name()
			declared = append(declared, declaration)
		}
	}
	return declared
}
