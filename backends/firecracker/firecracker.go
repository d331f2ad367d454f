// Package firecracker runs each container or pod in a Firecracker microVM.
//
// Create starts Firecracker in its jail, which gives the client a process whose
// network namespace it can wire. The VM boots at Start, when that is done. Its
// agent runs the containers, and reads their files from a file server on the node.
package firecracker

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// New returns the Firecracker backend.
func New() backends.Backend { return &backend{sandboxes: map[string]*container{}} }

type backend struct {
	mu sync.Mutex
	// sandboxes has each VM's first container, by its ID.
	sandboxes map[string]*container
}

func (*backend) Name() string { return policy.Firecracker }

func (b *backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	spec := req.Decision.Spec
	if err := errors.Join(oci.WriteSpec(req.Bundle, spec), oci.SavePoststop(req.Bundle, req.ID, spec)); err != nil {
		return nil, err
	}
	c, err := b.place(req)
	if err != nil {
		return nil, err
	}
	if c.process, err = newProcess(c.machine, req.Stdio, spec.Process); err != nil {
		return nil, err
	}
	go c.supervise(context.WithoutCancel(ctx))
	if err := oci.RunCreateHooks(ctx, req, c.Pid()); err != nil {
		return nil, errors.Join(err, c.Signal(ctx, syscall.SIGKILL))
	}
	return c, nil
}

// place returns a container in its pod's machine, or in a new one.
func (b *backend) place(req *backends.CreateRequest) (c *container, err error) {
	c = &container{
		req: req, oom: make(chan struct{}, 1),
		started: make(chan struct{}), killed: make(chan struct{}), ended: make(chan struct{}),
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if req.ID != req.SandboxID {
		if c.pod = b.sandboxes[req.SandboxID]; c.pod == nil {
			return nil, fmt.Errorf("sandbox %s is not running", req.SandboxID)
		}
		c.machine = c.pod.machine
		return c, nil
	}
	install, problem := findInstallation(req.Program)
	if problem != "" {
		return nil, errors.New(problem)
	}
	plan := planMachine(req)
	if plan.cgroup, err = newHostCgroup(&req.Instance, plan.size, req.Decision.Spec.Linux.Resources); err != nil {
		return nil, err
	}
	if c.machine, err = startMachine(install, plan); err != nil {
		return nil, err
	}
	b.sandboxes[req.ID] = c
	return c, nil
}

// machineDir has a VM's jail and disk. It is on containerd's disk, and never holds a mount of the node's.
func machineDir(inst *backends.Instance) string { return filepath.Join(inst.Bundle, "work", "vm") }

func (b *backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	if inst.ID == inst.SandboxID {
		b.mu.Lock()
		delete(b.sandboxes, inst.ID)
		b.mu.Unlock()
		if err := errors.Join(removeMachine(machineDir(inst)), cgroup.Purge(cgroup.Path(inst), inst.ID, inst.SystemdCgroup), cgroup.Remove(inst)); err != nil {
			return err
		}
	}
	oci.RunPoststop(ctx, inst.Bundle)
	return nil
}
