// Package admission connects the pure policy package to this host.
//
// It loads the policy and the spec, opens every file and namespace that the spec names, and lets the policy judge
// those descriptors. For an admitted container it then pins each descriptor with a bind mount, so that the backend
// uses the very objects that were checked. Both the shim and `bulkhead check` decide through it.
package admission

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts/readonly"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// Admitter decides requests under one policy.
type Admitter struct {
	Policy   Policy
	Backends []backends.Backend
	// Store lists the other containers, whose namespaces and cgroups a spec may name.
	Store state.Store
	// Sockets are containerd's and the shim's sockets, which no workload may mount.
	Sockets []string
}

// Result is a decision, together with the open files that it is about. The caller must close it.
type Result struct {
	*policy.Decision
	// Program and Version describe the chosen backend's program.
	Program, Version string

	request  *policy.Request
	resolver mounts.Resolver
	// sources holds the open mount sources by their index in the spec. The root's index is policy.RootFS.
	sources map[int]*mounts.Source
	// realPaths says where each of those is on the host.
	realPaths  map[int]string
	namespaces namespaces
	// pins is created on first use.
	pins *mounts.Pins
	// guard is set by Protect, and belongs to its caller.
	guard *readonly.Guard
	// rootInBundle is true if the root is the bundle's rootfs directory, which only containerd can change.
	rootInBundle bool
}

// Admit decides a Create. For a later container of a pod, pause is the record of the pod's pause container.
// Otherwise it is nil. Admit replaces req.Host, and keeps only its WasmLayer, which may come from [WasmLayerOf].
func (a *Admitter) Admit(ctx context.Context, req policy.Request, pause *state.Record) *Result {
	r := &Result{
		request:    &req,
		sources:    map[int]*mounts.Source{},
		realPaths:  map[int]string{},
		namespaces: namespaces{store: a.Store, pause: pause},
	}

	given := req.Host
	req.Host = a.host(&r.resolver, r.sources, req.Bundle)
	if given != nil {
		req.Host.WasmLayer = given.WasmLayer
	}
	req.Host.Source = r.openSource
	req.Host.Namespace = r.namespaces.describe
	req.Host.DeniedBefore = r.deniedBefore
	req.Host.Cgroup = func(path string) (policy.Cgroup, error) {
		return describeCgroup(a.Store, path, req.Namespace, req.ID)
	}
	// The policy stops probing at the backend that it chooses, so the last probe is that backend's.
	req.Host.Backend = func(settings policy.Backend) policy.BackendStatus {
		program, status := Probe(ctx, a.Backends, settings)
		r.Program = program
		r.Version = status.Version
		return status
	}

	r.Decision = a.Policy.Admit(&req)
	refuseIfUnresolved(&r.resolver, &r.Verdict)
	return r
}

// refuseIfUnresolved fails closed if the resolver could not read the mount table, and so had to guess where paths lead.
func refuseIfUnresolved(resolver *mounts.Resolver, verdict *policy.Verdict) {
	if err := resolver.Err(); err != nil {
		violation := policy.Violationf("path.unresolved", "no path can be checked: %s", err.Error())
		verdict.Violations = append(verdict.Violations, violation)
	}
}

// openSource opens the source of a bind mount, or the root, and describes it to the policy.
func (r *Result) openSource(mount int) (policy.Source, error) {
	spec := r.request.Spec
	path := r.request.SourcePath(mount)
	isBundleRootfs := mount == policy.RootFS && spec.Root.Path == "rootfs"
	recursive := mount == policy.RootFS || slices.Contains(spec.Mounts[mount].Options, "rbind")

	source, err := mounts.Open(path, recursive)
	if isBundleRootfs && errors.Is(err, fs.ErrNotExist) {
		// `bulkhead check` can judge a spec without its image.
		return policy.Source{Location: r.resolver.Locate(path), Type: fs.ModeDir}, nil
	}
	if err != nil {
		return policy.Source{}, err
	}
	r.sources[mount] = source

	described, err := r.resolver.Describe(source)
	r.realPaths[mount] = described.Path
	if err == nil && isBundleRootfs && described.Path == path {
		r.rootInBundle = true
		r.resolver.NameLayers(described.Location, r.request.RootOptions)
	}
	return described, err
}

// Locate returns where a host path led when it was checked. It must be called before Close.
func (r *Result) Locate(path string) string {
	return r.resolver.Locate(path).Path
}

// Close closes the sources and namespaces. Their pins stay mounted.
func (r *Result) Close() {
	for _, source := range r.sources {
		_ = source.Close()
	}
	clear(r.sources)
	r.namespaces.close()
	r.resolver = mounts.Resolver{}
}
