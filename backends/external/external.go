// Package external hands an admitted container to another installed shim. To
// that shim it plays containerd's part: it starts it, calls its task API, takes
// its events and cleans up after it.
package external

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

type backend struct {
	mu sync.Mutex
	// sandboxes are by folder, and hold this process's containers.
	sandboxes map[string]*sandbox
}

// New returns the backend for every [backends.NAME] that has a shim.
func New() backends.Backend { return &backend{sandboxes: map[string]*sandbox{}} }

func (*backend) Name() string { return backends.External }

// Probe claims no egress mode and no events: where another shim puts a
// workload's network and processes is its own affair.
func (*backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	name := settings.Shim
	if parts := strings.Split(name, "."); !filepath.IsAbs(name) && len(parts) > 1 {
		name = "containerd-shim-" + parts[len(parts)-2] + "-" + parts[len(parts)-1]
	}
	program, err := exec.LookPath(name)
	if err != nil {
		return "", policy.BackendStatus{Problem: fmt.Sprintf("%s is not on containerd's PATH; install it, or correct backends.%s.shim in the policy", name, settings.Name)}
	}
	if actual, _ := filepath.EvalSymlinks(program); filepath.Base(actual) == "containerd-shim-bulkhead-v1" {
		return "", policy.BackendStatus{Problem: fmt.Sprintf("%s is bulkhead itself; name another shim in backends.%s.shim", name, settings.Name)}
	}
	return program, policy.BackendStatus{}
}

func (b *backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	c := &container{inst: req.Instance, isolation: req.Decision.Backend.Isolation, oom: make(chan struct{}, 1), exitTold: make(chan struct{})}
	if err := b.join(c, req.Containerd); err != nil {
		return nil, err
	}
	spec, bundle := *req.Decision.Spec, innerBundle(&req.Instance)
	var err error
	if spec.Root, err = oci.Root(req); err != nil {
		return nil, err
	}
	for _, dir := range []string{"rootfs", "work"} {
		if err := os.MkdirAll(filepath.Join(bundle, dir), 0o711); err != nil {
			return nil, err
		}
	}
	if err := oci.WriteSpec(bundle, &spec); err != nil {
		return nil, err
	}
	if c.shim, err = startShim(ctx, &req.Instance); err != nil {
		return nil, err
	}
	if err := c.create(ctx, req.Stdio, spec.Process.Terminal); err != nil {
		return nil, err
	}
	return c, nil
}

// innerBundle is named for the container, since shims find a bundle by that.
func innerBundle(inst *backends.Instance) string { return filepath.Join(inst.Bundle, "shim", inst.ID) }

func (b *backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	var killErr error
	if c := b.find(inst); c == nil {
		// bulkhead's own shim was lost, and the other may be in the middle of a call.
		killErr = killShim(sandboxDir(inst))
	} else if c.shim != nil && !c.shim.release(ctx, inst.ID) && inst.ID == inst.SandboxID {
		killErr = killShim(sandboxDir(inst))
	}
	if err := errors.Join(killErr, deleteByProgram(ctx, inst), cgroup.Purge(inst.CgroupsPath, inst.ID, inst.SystemdCgroup)); err != nil {
		return err
	}
	return b.leave(inst)
}
