package external

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

const (
	// backgroundCallTimeout bounds the calls that no request from containerd is waiting for.
	backgroundCallTimeout = 30 * time.Second
	// hungShimTimeout is how long the external shim gets to kill or delete a container before it is killed itself. It
	// leaves the rest of Destroy's time for the clean-up that follows.
	hungShimTimeout = 15 * time.Second
)

// shim is one container's connection to the external shim.
type shim struct {
	client *ttrpc.Client
	// service is the ttrpc name of the task API, in the version that the shim serves.
	service   string
	namespace string
	// logFIFO is where the shim writes its log.
	logFIFO *os.File
}

// startShim starts the external shim for a container, and connects to it.
func startShim(ctx context.Context, dir sandboxDir, inst *backends.Instance) (*shim, error) {
	logFIFO, err := relayLog(ctx, inst)
	if err != nil {
		return nil, err
	}
	undo := cleanup.Make(func() { _ = logFIFO.Close() })
	defer undo.Clean()

	socket, version, err := runStartAction(ctx, dir, inst)
	if err != nil {
		return nil, err
	}
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	s := &shim{
		client:    ttrpc.NewClient(conn),
		service:   fmt.Sprintf("containerd.task.v%d.Task", version),
		namespace: inst.Namespace,
		logFIFO:   logFIFO,
	}
	undo.Add(func() { _ = s.client.Close() })

	if err := s.recordPid(ctx, dir, inst.ID); err != nil {
		return nil, err
	}
	undo.Release()
	return s, nil
}

// recordPid records the shim's own process for killShim, because the shim may have left the session of its start
// action. A shim that does not give its PID can be found only through that session.
func (s *shim) recordPid(ctx context.Context, dir sandboxDir, id string) error {
	var resp taskapi.ConnectResponse
	err := s.call(ctx, "Connect", &taskapi.ConnectRequest{ID: id}, &resp)
	if pid := int(resp.GetShimPid()); err == nil && hasMarker(pid, dir) {
		return recordProcess(dir, pid)
	}
	return nil
}

// relayLog creates the FIFO that a shim logs to, and copies its lines to bulkhead's log until it is closed.
func relayLog(ctx context.Context, inst *backends.Instance) (*os.File, error) {
	fifo, err := createFIFO(filepath.Join(innerBundle(inst), "log"), os.O_RDWR)
	if err != nil {
		return nil, err
	}

	go func() {
		logger := log.G(ctx).WithField("shim", filepath.Base(inst.Program))
		lines := bufio.NewReader(fifo)
		for {
			line, _, err := lines.ReadLine()
			if err != nil {
				return
			}
			logger.Info(string(line))
		}
	}()
	return fifo, nil
}

// call calls a method of the task API, whose versions 2 and 3 have the same messages. resp is nil for a method that
// returns nothing.
func (s *shim) call(ctx context.Context, method string, req, resp proto.Message) error {
	if resp == nil {
		resp = &emptypb.Empty{}
	}
	ctx = ttrpc.WithMetadata(ctx, ttrpc.MD{"containerd-namespace-ttrpc": {s.namespace}})

	err := s.client.Call(ctx, s.service, method, req, resp)
	if err == nil || errors.Is(err, ttrpc.ErrClosed) {
		return err
	}
	return errgrpc.ToNative(err)
}

// callBestEffort makes a call outside any request, and ignores its result.
func (s *shim) callBestEffort(method string, req proto.Message) {
	ctx, cancel := context.WithTimeout(context.Background(), backgroundCallTimeout)
	defer cancel()
	_ = s.call(ctx, method, req, nil)
}

// deleteTask has the shim kill and delete a container, and exit if that was its last. It then closes the connection,
// and reports whether the container is gone.
func (s *shim) deleteTask(ctx context.Context, id string) bool {
	ctx, cancel := context.WithTimeout(ctx, hungShimTimeout)
	defer cancel()

	_ = s.call(ctx, "Kill", &taskapi.KillRequest{ID: id, Signal: uint32(unix.SIGKILL), All: true}, nil)
	err := s.call(ctx, "Delete", &taskapi.DeleteRequest{ID: id}, &taskapi.DeleteResponse{})
	_ = s.call(ctx, "Shutdown", &taskapi.ShutdownRequest{ID: id}, nil)

	_ = s.client.Close()
	_ = s.logFIFO.Close()
	return err == nil || errdefs.IsNotFound(err)
}
