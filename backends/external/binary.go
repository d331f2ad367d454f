package external

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// action is one run of the external shim's binary, as containerd makes them: start or delete.
type action struct {
	name           string
	cmd            *exec.Cmd
	stdout, stderr bytes.Buffer
}

// newAction prepares a run with the flags and the environment that containerd gives a shim.
func newAction(ctx context.Context, dir sandboxDir, inst *backends.Instance, name string, extraFlags ...string) *action {
	args := []string{
		"-namespace", inst.Namespace,
		"-address", dir.daemonAddress(),
		"-publish-binary", "containerd",
		"-id", inst.ID,
	}
	args = append(args, extraFlags...)
	args = append(args, name)

	a := &action{name: name, cmd: exec.CommandContext(ctx, inst.Program, args...)}
	a.cmd.Dir = innerBundle(inst)
	a.cmd.Env = append(os.Environ(),
		"TTRPC_ADDRESS="+dir.eventsAddress(),
		"GRPC_ADDRESS="+dir.daemonAddress(),
		"NAMESPACE="+inst.Namespace,
		"MAX_SHIM_VERSION=2",
	)
	a.cmd.Stdout = &a.stdout
	a.cmd.Stderr = &a.stderr
	// The shim that start leaves running may keep the output pipes open.
	a.cmd.WaitDelay = time.Second
	return a
}

// run runs the action to completion. If onStart is not nil, it is called with the PID, and its error kills the action's
// process group.
func (a *action) run(onStart func(pid int) error) error {
	exits, err := reaper.Default.Start(a.cmd)
	if err != nil {
		return err
	}
	if onStart != nil {
		if err := onStart(a.cmd.Process.Pid); err != nil {
			_ = unix.Kill(-a.cmd.Process.Pid, unix.SIGKILL)
			_, _ = reaper.Default.Wait(a.cmd, exits)
			return err
		}
	}

	status, err := reaper.Default.Wait(a.cmd, exits)
	if err != nil || status != 0 {
		return fmt.Errorf("%s %s: exit status %d: %s", a.cmd.Args[0], a.name, status, strings.TrimSpace(a.stderr.String()))
	}
	return nil
}

// runStartAction starts the external shim, or finds the one that serves the pod. It returns the path of the shim's
// socket and the version of its task API.
func runStartAction(ctx context.Context, dir sandboxDir, inst *backends.Instance) (string, int32, error) {
	params, err := proto.Marshal(&bootapi.BootstrapParams{
		InstanceID:             inst.ID,
		Namespace:              inst.Namespace,
		SocketDir:              new(string(dir)),
		ContainerdGrpcAddress:  dir.daemonAddress(),
		ContainerdTtrpcAddress: dir.eventsAddress(),
		ContainerdBinary:       "containerd",
	})
	if err != nil {
		return "", 0, err
	}

	start := newAction(ctx, dir, inst, "start")
	start.cmd.Stdin = bytes.NewReader(params)
	// The marker and the recorded session are how killShim finds the shim.
	start.cmd.Env = append(start.cmd.Env, markerEnv(dir))
	start.cmd.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	if err := start.run(func(pid int) error { return recordProcess(dir, pid) }); err != nil {
		return "", 0, err
	}

	socket, version, err := parseStartOutput(start.stdout.Bytes())
	if err != nil {
		return "", 0, fmt.Errorf("%s start: %w", inst.Program, err)
	}
	return socket, version, nil
}

// parseStartOutput parses and checks what the start action printed.
func parseStartOutput(output []byte) (socket string, version int32, err error) {
	result := decodeStartOutput(output)
	socket = strings.TrimPrefix(result.GetAddress(), "unix://")
	version = result.GetVersion()

	supported := result.GetProtocol() == "ttrpc" && (version == 2 || version == 3)
	if !supported || !filepath.IsAbs(socket) {
		return "", 0, fmt.Errorf("%.200q is not a Unix socket with version 2 or 3 of the task API over ttrpc", output)
	}
	return socket, version, nil
}

// decodeStartOutput tries the formats that shims have used, from the newest: protobuf, JSON and a bare address.
func decodeStartOutput(output []byte) *bootapi.BootstrapResult {
	var fromProto bootapi.BootstrapResult
	err := proto.Unmarshal(output, &fromProto)
	if err == nil && fromProto.GetAddress() != "" {
		return &fromProto
	}
	var fromJSON bootapi.BootstrapResult
	err = json.Unmarshal(output, &fromJSON)
	if err == nil {
		return &fromJSON
	}
	return &bootapi.BootstrapResult{Address: string(bytes.TrimSpace(output)), Version: 2, Protocol: "ttrpc"}
}

// runDeleteAction has the external shim's binary remove what is left of a container, as containerd does after every
// task.
//
// The action gets no marker. A pod's containers are cleaned up concurrently, and killShim for one must not kill
// another's delete.
func runDeleteAction(ctx context.Context, dir sandboxDir, inst *backends.Instance) error {
	// The bundle is the action's working directory, and may have been lost.
	bundle := innerBundle(inst)
	if err := os.MkdirAll(bundle, 0o700); err != nil {
		return err
	}

	// The action fails for a container that the shim never created. containerd carries on then too.
	if err := newAction(ctx, dir, inst, "delete", "-bundle", bundle).run(nil); err != nil {
		log.G(ctx).WithError(err).Warn("the other shim's clean-up failed")
	}
	return ctx.Err()
}
