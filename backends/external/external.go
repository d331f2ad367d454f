// Package external runs an admitted container with another installed containerd shim, called the external shim here.
//
// The backend does for that shim what containerd would: it runs the shim binary's start and delete actions, calls its
// task API over ttrpc, and receives its events.
package external

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/sandboxes"
	"github.com/bulkhead-runtime/bulkhead/internal/bundle"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// New returns the backend that serves every [backends.NAME] table with a shim key, with the default directories.
func New() backends.Backend { return NewWithDirs(backends.DefaultDirs()) }

// NewWithDirs is like New, but keeps the external shims' sockets under dirs.Run. That path must be short, because the
// path of a Unix socket is limited to 107 bytes, and shims name theirs by a SHA-256.
func NewWithDirs(dirs backends.Dirs) backends.Backend {
	return &backend{stateDir: filepath.Join(dirs.Run, ".shims")}
}

type backend struct {
	// stateDir holds a sandboxDir for each sandbox.
	stateDir string
	// sandboxes are those that have a container in this process.
	sandboxes sandboxes.Table[sandbox]
}

func (*backend) Name() string { return backends.External }

// Probe claims no egress mode and no events, because bulkhead cannot know where an external shim puts a workload's
// network and processes.
func (*backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	name := binaryName(settings.Shim)
	program, err := exec.LookPath(name)
	if err != nil {
		problem := fmt.Sprintf("%s is not on containerd's PATH; install it, or correct backends.%s.shim in the policy",
			name, settings.Name)
		return "", policy.BackendStatus{Problem: problem}
	}

	resolved, _ := filepath.EvalSymlinks(program)
	if filepath.Base(resolved) == "containerd-shim-bulkhead-v1" {
		problem := fmt.Sprintf("%s is bulkhead itself; name another shim in backends.%s.shim", name, settings.Name)
		return "", policy.BackendStatus{Problem: problem}
	}
	return program, policy.BackendStatus{}
}

// binaryName turns a runtime name such as io.containerd.kata.v2 into containerd-shim-kata-v2, as containerd does. It
// returns an absolute path, or a name without a dot, unchanged.
func binaryName(runtime string) string {
	parts := strings.Split(runtime, ".")
	if filepath.IsAbs(runtime) || len(parts) < 2 {
		return runtime
	}
	return "containerd-shim-" + parts[len(parts)-2] + "-" + parts[len(parts)-1]
}

func (b *backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	c := &container{
		inst:      req.Instance,
		dir:       b.sandboxDir(&req.Instance),
		isolation: req.Decision.Backend.Isolation,
		oom:       make(chan struct{}, 1),
		exitEvent: make(chan struct{}),
	}
	if err := b.joinSandbox(c, req.Containerd); err != nil {
		return nil, err
	}
	if err := writeInnerBundle(req); err != nil {
		return nil, err
	}

	var err error
	c.shim, err = startShim(ctx, c.dir, &req.Instance)
	if err != nil {
		return nil, err
	}
	if err := c.create(ctx, req.Stdio, req.Decision.Spec.Process.Terminal); err != nil {
		return nil, err
	}
	return c, nil
}

// innerBundle returns the bundle that the external shim gets, which is inside bulkhead's own. Its name is the
// container's ID, because shims find a bundle by that.
func innerBundle(inst *backends.Instance) string { return filepath.Join(inst.Bundle, "shim", inst.ID) }

// writeInnerBundle creates the inner bundle as containerd would, with the spec that was admitted.
func writeInnerBundle(req *backends.CreateRequest) error {
	root, err := oci.Root(req)
	if err != nil {
		return err
	}
	spec := *req.Decision.Spec
	spec.Root = root

	dir := innerBundle(&req.Instance)
	for _, name := range []string{"rootfs", "work"} {
		if err := os.MkdirAll(filepath.Join(dir, name), 0o711); err != nil {
			return err
		}
	}
	return bundle.WriteSpec(dir, &spec)
}

func (b *backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	dir := b.sandboxDir(inst)

	// Each step runs even if an earlier one failed.
	stopErr := b.stopTask(ctx, dir, inst)
	deleteErr := runDeleteAction(ctx, dir, inst)
	purgeErr := cgroup.Purge(inst.CgroupsPath, inst.ID, inst.SystemdCgroup)
	if err := errors.Join(stopErr, deleteErr, purgeErr); err != nil {
		return err
	}
	return b.leaveSandbox(dir, inst)
}

// stopTask asks the external shim to delete the container, and kills the shim if it cannot be asked or does not comply.
func (b *backend) stopTask(ctx context.Context, dir sandboxDir, inst *backends.Instance) error {
	c := b.findContainer(inst)
	if c == nil {
		// bulkhead's own shim crashed, and the external shim may be in the middle of a call.
		return killShim(dir)
	}
	if c.shim == nil {
		return nil
	}

	deleted := c.shim.deleteTask(ctx, inst.ID)
	// One container's failure must not kill the shim that the rest of its pod uses.
	if !deleted && sandboxes.IsOwner(inst) {
		return killShim(dir)
	}
	return nil
}
