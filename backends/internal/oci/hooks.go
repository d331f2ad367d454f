package oci

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// RunCreateHooks runs the prestart and createRuntime hooks. Call it once pid has the container's namespaces.
func RunCreateHooks(ctx context.Context, req *backends.CreateRequest, pid int) error {
	hooks := req.Decision.Spec.Hooks
	if hooks == nil {
		return nil
	}
	due := slices.Concat(hooks.Prestart, hooks.CreateRuntime) //nolint:staticcheck // Docker still uses prestart.
	return runHooks(ctx, due, stateOf(req, pid, specs.StateCreating))
}

// RunStartHooks runs the poststart hooks.
func RunStartHooks(ctx context.Context, req *backends.CreateRequest, pid int) error {
	hooks := req.Decision.Spec.Hooks
	if hooks == nil {
		return nil
	}
	return runHooks(ctx, hooks.Poststart, stateOf(req, pid, specs.StateRunning))
}

// stateOf returns the OCI state that a hook reads from its stdin.
func stateOf(req *backends.CreateRequest, pid int, status specs.ContainerState) specs.State {
	return specs.State{
		Version:     specs.Version,
		ID:          req.ID,
		Status:      status,
		Pid:         pid,
		Bundle:      req.Bundle,
		Annotations: req.Decision.Spec.Annotations,
	}
}

// savedPoststop is the content of poststop.json in the bundle. It is on disk because the hooks may have to run in
// another process, after the shim has crashed.
type savedPoststop struct {
	Hooks []specs.Hook `json:"hooks"`
	State specs.State  `json:"state"`
}

func poststopFile(bundle string) string { return filepath.Join(bundle, "poststop.json") }

// SavePoststop stores the spec's poststop hooks in the bundle, for RunPoststop.
func SavePoststop(bundle, id string, spec *specs.Spec) error {
	if spec.Hooks == nil || len(spec.Hooks.Poststop) == 0 {
		return nil
	}
	data, err := json.Marshal(savedPoststop{
		Hooks: spec.Hooks.Poststop,
		State: specs.State{
			Version:     specs.Version,
			ID:          id,
			Status:      specs.StateStopped,
			Bundle:      bundle,
			Annotations: spec.Annotations,
		},
	})
	if err != nil {
		return err
	}
	return os.WriteFile(poststopFile(bundle), data, 0o600)
}

// RunPoststop runs the hooks that SavePoststop stored. The OCI spec makes their failure only a warning.
func RunPoststop(ctx context.Context, bundle string) {
	data, err := os.ReadFile(poststopFile(bundle))
	if err != nil {
		return
	}
	var saved savedPoststop
	if err := json.Unmarshal(data, &saved); err != nil {
		return
	}

	hookErr := runHooks(ctx, saved.Hooks, saved.State)
	// The file is removed even after a failure, so that a second Destroy does not run the hooks again.
	removeErr := os.Remove(poststopFile(bundle))
	if err := errors.Join(hookErr, removeErr); err != nil {
		log.G(ctx).WithError(err).Warn("a poststop hook failed")
	}
}

// runHooks runs hooks on the host in order, and stops at the first that fails.
func runHooks(ctx context.Context, hooks []specs.Hook, state specs.State) error {
	stdin, err := json.Marshal(state)
	if err != nil {
		return err
	}
	for _, hook := range hooks {
		if err := runHook(ctx, hook, state.Bundle, stdin); err != nil {
			return fmt.Errorf("run the hook %w", err)
		}
	}
	return nil
}

func runHook(ctx context.Context, hook specs.Hook, bundle string, stdin []byte) error {
	if hook.Timeout != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(*hook.Timeout)*time.Second)
		defer cancel()
	}

	cmd := exec.CommandContext(ctx, hook.Path)
	if len(hook.Args) > 0 {
		cmd.Args = hook.Args
	}
	cmd.Env = hook.Env
	cmd.Dir = bundle
	cmd.Stdin = bytes.NewReader(stdin)
	return Run(cmd)
}
