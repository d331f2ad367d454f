// Package firecracker is the backend that runs each container or pod in a Firecracker microVM.
//
// Create starts Firecracker in its jail, which gives the client a PID whose network namespace it can set up. The VM boots
// at Start, once that is done. An agent in the guest runs the containers, and reads their files from a FUSE server on
// the host. Each container has one, and so has each volume that the containers of a pod can share.
//
// In this package, a snapshot is always Firecracker's saved state of a VM. containerd's snapshot is called the rootfs.
package firecracker

import (
	"context"
	"errors"
	"path/filepath"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/sandboxes"
	"github.com/bulkhead-runtime/bulkhead/internal/bundle"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// New returns the Firecracker backend, with the default directories.
func New() backends.Backend {
	return NewWithDirs(backends.DefaultDirs())
}

// NewWithDirs returns the Firecracker backend. It makes trial boots under dirs.Run, and keeps snapshots under dirs.Cache.
func NewWithDirs(dirs backends.Dirs) backends.Backend {
	return &backend{
		trialDir: filepath.Join(dirs.Run, ".fc"),
		cacheDir: filepath.Join(dirs.Cache, "snapshots"),
	}
}

type backend struct {
	// trialDir holds the results of trial boots, and the VM of a trial that is under way.
	trialDir string
	// cacheDir is the root of the snapshot cache.
	cacheDir string
	// sandboxes holds the container that owns each VM.
	sandboxes sandboxes.Table[container]
}

func (*backend) Name() string { return policy.Firecracker }

func (b *backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	spec := req.Decision.Spec
	// The hooks are saved first, so that Destroy runs them whichever later step fails.
	if err := oci.SavePoststop(req.Bundle, req.ID, spec); err != nil {
		return nil, err
	}
	if err := bundle.WriteSpec(req.Bundle, spec); err != nil {
		return nil, err
	}

	c := newContainer(req)
	var err error
	if sandboxes.IsOwner(&req.Instance) {
		err = b.createSandbox(c)
	} else {
		err = b.joinSandbox(c)
	}
	if err != nil {
		return nil, err
	}
	c.process, err = newProcess(c.machine, req.Stdio, spec.Process)
	if err != nil {
		return nil, err
	}
	go c.supervise(context.WithoutCancel(ctx))

	if err := oci.RunCreateHooks(ctx, req, c.Pid()); err != nil {
		killErr := c.Signal(ctx, syscall.SIGKILL)
		return nil, errors.Join(err, killErr)
	}
	return c, nil
}

// createSandbox starts a machine for c, which is a lone container or a pod's pause container.
func (b *backend) createSandbox(c *container) error {
	return b.sandboxes.Update(&c.req.Instance, func(current *container) (*container, error) {
		install, problem := findInstallation(c.req.Program)
		if problem != "" {
			return current, errors.New(problem)
		}
		config, err := newMachineConfig(c.req, b.cacheDir)
		if err != nil {
			return current, err
		}
		c.machine, err = startMachine(install, config)
		if err != nil {
			return current, err
		}
		return c, nil
	})
}

// joinSandbox puts c in its pod's machine.
func (b *backend) joinSandbox(c *container) error {
	c.pause = b.sandboxes.Get(&c.req.Instance)
	if c.pause == nil {
		return sandboxes.NotRunning(&c.req.Instance)
	}
	c.machine = c.pause.machine
	return nil
}

// machineDir returns the directory for a VM's jail and disk. The bundle's work directory is on containerd's disk, and not
// in /run. Nothing is ever mounted in it in the host's mount namespace, so it is safe to remove recursively.
func machineDir(inst *backends.Instance) string {
	return filepath.Join(inst.Bundle, "work", "vm")
}

func (b *backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	if sandboxes.IsOwner(inst) {
		if err := b.destroySandbox(inst); err != nil {
			return err
		}
	}
	oci.RunPoststop(ctx, inst.Bundle)
	return nil
}

// destroySandbox runs every step even if an earlier one fails, so that no process survives, and collects the errors.
func (b *backend) destroySandbox(inst *backends.Instance) error {
	b.sandboxes.Delete(inst)
	machineErr := removeMachine(machineDir(inst))
	purgeErr := cgroup.Purge(cgroup.Path(inst), inst.ID, inst.SystemdCgroup)
	removeErr := cgroup.Remove(inst)
	return errors.Join(machineErr, purgeErr, removeErr)
}
