// Package wasm runs a WASI preview 1 module in bulkhead-wasm, a jailed process
// in the container's cgroup. The engine is in that program alone.
package wasm

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const runnerProgram = "bulkhead-wasm"

type backend struct{}

// New returns the wasm backend.
func New() backends.Backend { return backend{} }

func (backend) Name() string { return policy.Wasm }

func (backend) Probe(_ context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	program := settings.Path
	if self, err := os.Executable(); program == "" && err == nil {
		program = filepath.Join(filepath.Dir(self), runnerProgram)
	}
	if _, err := exec.LookPath(program); err != nil {
		return "", policy.BackendStatus{Problem: program + " is not a program; install bulkhead again, or correct backends.wasm.path in the policy"}
	}
	// A module has no network, so it keeps every mode and makes no connection.
	return program, policy.BackendStatus{Egress: network.Modes(), Events: []string{policy.EventExec, policy.EventConnect}}
}

func (backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	if err := oci.SavePoststop(req.Bundle, req.ID, req.Decision.Spec); err != nil {
		return nil, err
	}
	c, err := launch(req)
	if err != nil {
		return nil, err
	}
	if err = c.prepare(ctx); err == nil {
		err = oci.RunCreateHooks(ctx, req, c.Pid())
	}
	if err != nil {
		_ = c.Process.Signal(ctx, syscall.SIGKILL)
		c.Wait()
		_ = c.Console().Close()
		return nil, err
	}
	return c, nil
}

func identityFile(bundle string) string { return filepath.Join(bundle, "wasm.json") }

// remember is called before the runner has its orders. Without them it ends with the shim.
func remember(bundle string, pid int) error {
	data, err := json.Marshal(proc.Identify(pid))
	return errors.Join(err, os.WriteFile(identityFile(bundle), data, 0o600))
}

func (backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	var runner proc.Identity
	if data, err := os.ReadFile(identityFile(inst.Bundle)); err == nil && json.Unmarshal(data, &runner) == nil {
		cgroup.Thaw(runner)
		runner.Kill()
	}
	oci.RunPoststop(ctx, inst.Bundle)
	// The bundle, and the runner's identity with it, may be gone.
	return errors.Join(cgroup.Purge(cgroup.Path(inst), inst.ID, inst.SystemdCgroup), cgroup.Remove(inst))
}
