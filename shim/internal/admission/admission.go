// Package admission puts a request before the policy together with the facts of this
// node, and turns an admission into a spec that can be run without a race.
// The shim and bulkhead check both decide through it.
package admission

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// Admitter decides under one policy.
type Admitter struct {
	Policy   Policy
	Backends []backends.Backend
	Store    state.Store
	// Sockets are containerd's and the shim's.
	Sockets []string
}

// Backend returns the implementation of the named backend, or nil.
func Backend(all []backends.Backend, name string, external bool) backends.Backend {
	if external {
		name = backends.External
	}
	if i := slices.IndexFunc(all, func(b backends.Backend) bool { return b.Name() == name }); i >= 0 {
		return all[i]
	}
	return nil
}

// Result is a decision, and the open files that it was made about. It must be closed.
type Result struct {
	*policy.Decision
	// Program and Version are those of the chosen backend.
	Program, Version string

	node       mounts.Resolver
	sources    map[int]*mounts.Source
	namespaces namespaces
	// namespace and id are the container's.
	namespace, id string
	// pins is made on first use.
	pins *mounts.Pins
	// ownRoot is whether the root is the bundle's, which only containerd can change.
	ownRoot bool
}

// Admit decides a request. pod is the record of its pod's first container, or nil.
func (g *Admitter) Admit(ctx context.Context, req policy.Request, pod *state.Record) *Result {
	t := &Result{sources: map[int]*mounts.Source{}}
	host := g.host(t, req.Bundle)
	host.Source = func(mount int) (policy.Source, error) { return t.open(&req, mount) }
	t.namespace, t.id = req.Namespace, req.ID
	host.DeniedBefore = t.deniedBefore
	t.namespaces.pod = pod
	host.Namespace = t.namespaces.describe
	host.Cgroup = func(path string) (policy.Cgroup, error) { return describeCgroup(path, req.Namespace, req.ID) }
	host.Backend = func(settings policy.Backend) (status policy.BackendStatus) {
		t.Program, status = Probe(ctx, g.Backends, settings)
		t.Version = status.Version
		return status
	}
	req.Host = host
	t.Decision = g.Policy.Admit(&req)
	t.failClosed(&t.Verdict)
	return t
}

// Probe says whether a backend works on this node.
func Probe(ctx context.Context, all []backends.Backend, settings policy.Backend) (program string, status policy.BackendStatus) {
	b := Backend(all, settings.Name, settings.Shim != "")
	if b == nil {
		return "", policy.BackendStatus{Problem: "this release of bulkhead does not have that backend; use gvisor, firecracker or runc"}
	}
	return b.Probe(ctx, settings)
}

// failClosed refuses if the policy was given guesses in place of facts.
func (t *Result) failClosed(v *policy.Verdict) {
	if err := t.node.Err(); err != nil {
		v.Violations = append(v.Violations, policy.Violationf("path.unresolved", "no path can be checked: %s", err.Error()))
	}
}

func (t *Result) open(req *policy.Request, mount int) (policy.Source, error) {
	path := req.SourcePath(mount)
	inBundle := mount == policy.RootFS && req.Spec.Root.Path == "rootfs"
	source, err := mounts.Open(path, mount == policy.RootFS || slices.Contains(req.Spec.Mounts[mount].Options, "rbind"))
	if inBundle && errors.Is(err, fs.ErrNotExist) {
		// A spec can be checked without its image.
		return policy.Source{Location: t.node.Locate(path), Type: fs.ModeDir}, nil
	}
	if err != nil {
		return policy.Source{}, err
	}
	t.sources[mount] = source
	described, err := t.node.Describe(source)
	if err == nil && inBundle && described.Path == path {
		t.ownRoot = true
		t.node.NameLayers(described.Location, req.RootOptions)
	}
	return described, err
}

// Close closes the sources and namespaces. Their pins stay.
func (t *Result) Close() {
	for _, source := range t.sources {
		_ = source.Close()
	}
	t.namespaces.close()
	t.sources, t.node = nil, mounts.Resolver{}
}

// Locate returns where a path of the node led when it was checked.
func (t *Result) Locate(path string) string { return t.node.Locate(path).Path }

// Prepare finishes the admitted spec: it pins the sources and namespaces in the container's
// run folder, and adds what depends on this node.
func (t *Result) Prepare(containerDir string) error {
	if err := t.applyDefaultSeccomp(); err != nil {
		return err
	}
	fitOOMScore(t.Spec.Process)
	if err := t.pin(containerDir); err != nil {
		return err
	}
	return t.pinNamespaces(containerDir)
}

func (t *Result) pinsIn(containerDir string) (_ *mounts.Pins, err error) {
	if t.pins == nil {
		t.pins, err = mounts.NewPins(containerDir, rootGroup(t.Spec))
	}
	return t.pins, err
}

func (t *Result) pin(containerDir string) error {
	spec := t.Spec
	for _, mount := range slices.Sorted(maps.Keys(t.sources)) {
		if mount == policy.RootFS && t.ownRoot {
			continue
		}
		pins, err := t.pinsIn(containerDir)
		if err != nil {
			return err
		}
		var source *string
		var options []string
		if mount == policy.RootFS {
			spec.Root = new(*spec.Root)
			source, options = &spec.Root.Path, []string{spec.Linux.RootfsPropagation}
		} else {
			source, options = &spec.Mounts[mount].Source, spec.Mounts[mount].Options
		}
		pin, err := pins.Add(t.sources[mount], slices.Contains(options, "shared") || slices.Contains(options, "rshared"))
		if err != nil {
			return fmt.Errorf("pin %s: %w", *source, err)
		}
		*source = pin
	}
	return nil
}

// rootGroup returns the node's ID for the container's group 0.
func rootGroup(spec *specs.Spec) uint32 {
	for _, m := range spec.Linux.GIDMappings {
		if m.ContainerID == 0 {
			return m.HostID
		}
	}
	return 0
}

// Running is a container that an exec asks to enter.
type Running struct {
	Decision *policy.Decision
	Bundle   string
	// Root is the container's root on the node, and Pid its first process.
	Root string
	Pid  int
}

func (c Running) openRoot() (*mounts.Source, error) {
	if c.Decision.Backend.Isolation == policy.IsolationContainer {
		return mounts.OpenProcessRoot(c.Pid)
	}
	// Of a sandbox, only the image can be seen from here. Its /proc is not the node's.
	return mounts.Open(c.Root, false)
}

// AdmitExec decides an exec. The ticket has no decision of its own, and must be closed.
func (g *Admitter) AdmitExec(c Running, process *specs.Process, logs []string) (*specs.Process, policy.Verdict, *Result) {
	t := &Result{sources: map[int]*mounts.Source{}}
	root, err := c.openRoot()
	if err != nil {
		return nil, policy.Verdict{Violations: []policy.Violation{
			policy.Violationf("path.unresolved", "the container's root cannot be opened (%s); start the container again", err.Error()),
		}}, t
	}
	t.sources[policy.RootFS] = root
	admitted, verdict := c.Decision.AdmitExec(&policy.ExecRequest{Process: process, Logs: logs, Host: g.host(t, c.Bundle)})
	if t.failClosed(&verdict); verdict.Admitted() {
		fitOOMScore(admitted)
	}
	return admitted, verdict, t
}
