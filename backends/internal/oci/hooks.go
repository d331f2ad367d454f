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
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// runHooks runs hooks on the node, in order, for a backend that has no OCI runtime to do that.
func runHooks(ctx context.Context, hooks []specs.Hook, state specs.State) error {
	input, err := json.Marshal(state)
	if err != nil {
		return err
	}
	for _, hook := range hooks {
		ctx, cancel := ctx, func() {}
		if hook.Timeout != nil {
			ctx, cancel = context.WithTimeout(ctx, time.Duration(*hook.Timeout)*time.Second)
		}
		cmd := exec.CommandContext(ctx, hook.Path)
		cmd.Env, cmd.Dir, cmd.Stdin = hook.Env, state.Bundle, bytes.NewReader(input)
		if len(hook.Args) > 0 {
			cmd.Args = hook.Args
		}
		err := Run(cmd)
		if cancel(); err != nil {
			return fmt.Errorf("run the hook %w", err)
		}
	}
	return nil
}

// RunCreateHooks runs the hooks that are due once the container's process, pid, has its namespaces.
func RunCreateHooks(ctx context.Context, req *backends.CreateRequest, pid int) error {
	hooks := req.Decision.Spec.Hooks
	if hooks == nil {
		return nil
	}
	return runHooks(ctx, slices.Concat(hooks.Prestart, hooks.CreateRuntime), stateOf(req, pid, specs.StateCreating)) //nolint:staticcheck // Docker still uses prestart.
}

// RunStartHooks runs the poststart hooks.
func RunStartHooks(ctx context.Context, req *backends.CreateRequest, pid int) error {
	hooks := req.Decision.Spec.Hooks
	if hooks == nil {
		return nil
	}
	return runHooks(ctx, hooks.Poststart, stateOf(req, pid, specs.StateRunning))
}

func stateOf(req *backends.CreateRequest, pid int, status specs.ContainerState) specs.State {
	return specs.State{Version: specs.Version, ID: req.ID, Status: status, Pid: pid, Bundle: req.Bundle, Annotations: req.Decision.Spec.Annotations}
}

// Run runs a command to its end. Its error has the command's output.
func Run(cmd *exec.Cmd) error {
	var output bytes.Buffer
	// A child that it leaves running may keep the pipe open.
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return fmt.Errorf("%s: %w", cmd.Path, err)
	}
	if status, err := reaper.Default.Wait(cmd, exits); err != nil || status != 0 {
		return fmt.Errorf("%s: exit status %d: %s", cmd.Path, status, strings.TrimSpace(output.String()))
	}
	return nil
}

// poststop is what a bundle keeps for RunPoststop, which may follow a crash.
type poststop struct {
	Hooks []specs.Hook `json:"hooks"`
	State specs.State  `json:"state"`
}

func poststopFile(bundle string) string { return filepath.Join(bundle, "poststop.json") }

// SavePoststop notes the spec's poststop hooks in the bundle.
func SavePoststop(bundle, id string, spec *specs.Spec) error {
	if spec.Hooks == nil || len(spec.Hooks.Poststop) == 0 {
		return nil
	}
	data, err := json.Marshal(poststop{spec.Hooks.Poststop, specs.State{Version: specs.Version, ID: id, Status: specs.StateStopped, Bundle: bundle, Annotations: spec.Annotations}})
	if err != nil {
		return err
	}
	return os.WriteFile(poststopFile(bundle), data, 0o600)
}

// RunPoststop runs the hooks that SavePoststop noted, once. The OCI spec makes their failure a warning.
func RunPoststop(ctx context.Context, bundle string) {
	var saved poststop
	if data, err := os.ReadFile(poststopFile(bundle)); err != nil || json.Unmarshal(data, &saved) != nil {
		return
	}
	if err := errors.Join(runHooks(ctx, saved.Hooks, saved.State), os.Remove(poststopFile(bundle))); err != nil {
		log.G(ctx).WithError(err).Warn("a poststop hook failed")
	}
}
