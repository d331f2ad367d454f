package external

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// releaseTimeout leaves the rest of a Destroy's time to what follows a shim that hangs.
const releaseTimeout = 15 * time.Second

// shim is a connection to the other shim.
type shim struct {
	client             *ttrpc.Client
	service, namespace string
	log                *os.File
}

// runProgram runs the shim's program with one of its actions, and returns what it printed.
func runProgram(ctx context.Context, inst *backends.Instance, input []byte, action ...string) ([]byte, error) {
	dir := sandboxDir(inst)
	cmd := exec.CommandContext(ctx, inst.Program, append([]string{"-namespace", inst.Namespace, "-address", daemonAddress(dir), "-publish-binary", "containerd", "-id", inst.ID}, action...)...)
	cmd.Env = append(os.Environ(), "TTRPC_ADDRESS="+eventsAddress(dir), "GRPC_ADDRESS="+daemonAddress(dir), "NAMESPACE="+inst.Namespace, "MAX_SHIM_VERSION=2")
	starting := action[0] == "start"
	if starting { // a pod's containers are cleaned up at once, and must not end each other's delete
		cmd.Env = append(cmd.Env, marker(dir))
		cmd.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	}
	var output, complaints bytes.Buffer
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = innerBundle(inst), bytes.NewReader(input), &output, &complaints, time.Second
	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return nil, err
	}
	if starting {
		if err := recordProcess(dir, cmd.Process.Pid); err != nil {
			_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL)
			_, _ = reaper.Default.Wait(cmd, exits)
			return nil, err
		}
	}
	if status, err := reaper.Default.Wait(cmd, exits); err != nil || status != 0 {
		return nil, fmt.Errorf("%s %s: exit status %d: %s", inst.Program, action[len(action)-1], status, strings.TrimSpace(complaints.String()))
	}
	return output.Bytes(), nil
}

func startShim(ctx context.Context, inst *backends.Instance) (_ *shim, err error) {
	dir := sandboxDir(inst)
	params, err := proto.Marshal(&bootapi.BootstrapParams{
		InstanceID: inst.ID, Namespace: inst.Namespace, SocketDir: &dir,
		ContainerdGrpcAddress: daemonAddress(dir), ContainerdTtrpcAddress: eventsAddress(dir), ContainerdBinary: "containerd",
	})
	if err != nil {
		return nil, err
	}
	s := &shim{namespace: inst.Namespace}
	if s.log, err = relayLog(ctx, inst); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = s.log.Close()
		}
	}()
	answer, err := runProgram(ctx, inst, params, "start")
	if err != nil {
		return nil, err
	}
	socket, version, err := parseAnswer(answer)
	if err != nil {
		return nil, fmt.Errorf("%s start: %w", inst.Program, err)
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	s.client, s.service = ttrpc.NewClient(conn), fmt.Sprintf("containerd.task.v%d.Task", version)
	// The shim may have left the session of its start action. One that does not tell its PID is found by that alone.
	var connected taskapi.ConnectResponse
	if s.call(ctx, "Connect", &taskapi.ConnectRequest{ID: inst.ID}, &connected) == nil && hasMarker(int(connected.GetShimPid()), dir) {
		if err := recordProcess(dir, int(connected.GetShimPid())); err != nil {
			return nil, errors.Join(err, s.client.Close())
		}
	}
	return s, nil
}

// parseAnswer reads what start prints, which has been an address, JSON and protobuf in turn.
func parseAnswer(answer []byte) (socket string, version int32, err error) {
	var result bootapi.BootstrapResult
	if proto.Unmarshal(answer, &result) != nil || result.GetAddress() == "" {
		if result.Reset(); json.Unmarshal(answer, &result) != nil {
			result.Address, result.Version, result.Protocol = string(bytes.TrimSpace(answer)), 2, "ttrpc"
		}
	}
	socket, version = strings.TrimPrefix(result.GetAddress(), "unix://"), result.GetVersion()
	if !filepath.IsAbs(socket) || result.GetProtocol() != "ttrpc" || version != 2 && version != 3 {
		return "", 0, fmt.Errorf("%.200q is not a Unix socket with version 2 or 3 of the task API over ttrpc", answer)
	}
	return socket, version, nil
}

// relayLog makes the FIFO that a shim logs to, and copies it to bulkhead's log until it is closed.
func relayLog(ctx context.Context, inst *backends.Instance) (*os.File, error) {
	fifo, err := openFIFO(filepath.Join(innerBundle(inst), "log"), os.O_RDWR)
	if err != nil {
		return nil, err
	}
	go func() {
		logger := log.G(ctx).WithField("shim", filepath.Base(inst.Program))
		for lines := bufio.NewReader(fifo); ; {
			line, _, err := lines.ReadLine()
			if err != nil {
				return
			}
			logger.Info(string(line))
		}
	}()
	return fifo, nil
}

func openFIFO(path string, flags int) (*os.File, error) {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, fmt.Errorf("make %s: %w", path, err)
	}
	return os.OpenFile(path, flags|unix.O_NONBLOCK, 0)
}

// call makes a request of the task API, whose two versions have the same messages.
func (s *shim) call(ctx context.Context, method string, request, response proto.Message) error {
	if response == nil {
		response = &emptypb.Empty{}
	}
	ctx = ttrpc.WithMetadata(ctx, ttrpc.MD{"containerd-namespace-ttrpc": {s.namespace}})
	err := s.client.Call(ctx, s.service, method, request, response)
	if err == nil || errors.Is(err, ttrpc.ErrClosed) {
		return err
	}
	return errgrpc.ToNative(err)
}

// release has the shim delete the container, and leave if that was its last. It reports whether the shim did as asked.
func (s *shim) release(ctx context.Context, id string) bool {
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	_ = s.call(ctx, "Kill", &taskapi.KillRequest{ID: id, Signal: uint32(unix.SIGKILL), All: true}, nil)
	err := s.call(ctx, "Delete", &taskapi.DeleteRequest{ID: id}, &taskapi.DeleteResponse{})
	_ = s.call(ctx, "Shutdown", &taskapi.ShutdownRequest{ID: id}, nil)
	_, _ = s.client.Close(), s.log.Close()
	return err == nil || errdefs.IsNotFound(err)
}

// deleteByProgram has the shim's program remove what is left, as containerd does after every task.
func deleteByProgram(ctx context.Context, inst *backends.Instance) error {
	bundle := innerBundle(inst)
	if err := os.MkdirAll(bundle, 0o700); err != nil { // it may have been lost
		return err
	}
	// It fails for a container that the shim never made, and containerd goes on too.
	if _, err := runProgram(ctx, inst, nil, "-bundle", bundle, "delete"); err != nil {
		log.G(ctx).WithError(err).Warn("the other shim's clean-up failed")
	}
	return ctx.Err()
}
