// Package ctdprobe asks a running containerd what it has loaded, and looks at how it was started.
package ctdprobe

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"regexp"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
)

const (
	timeout = 10 * time.Second
	// maxMessageSize is the kubelet's limit too.
	maxMessageSize = 16 << 20
)

// Daemon is a containerd that has answered.
type Daemon struct {
	// PID is 0 if containerd is outside this PID namespace.
	PID int
	// CRI is whether it serves CRI. The fields below are set only if it does.
	CRI      bool
	Version  string
	Runtimes ctdconfig.Handlers
	// Root is containerd's root directory.
	Root string
	// HasPods is whether any pod is running, which shows that a kubelet uses this containerd.
	HasPods bool
}

// ignoresRuntimePath matches the releases before 1.6.21 and 1.7.1. Debian's versions are not semantic, as in 1.6.20~ds1.
// See https://github.com/containerd/containerd/issues/8207.
var ignoresRuntimePath = regexp.MustCompile(`^v?1\.(6\.(1?\d|20)|7\.0)(\D|$)`)

// IgnoresRuntimePath reports whether CRI is known to accept a handler's runtime_path, and then search PATH all the same.
func (d *Daemon) IgnoresRuntimePath() bool {
	return d != nil && ignoresRuntimePath.MatchString(d.Version)
}

// Ask returns what the containerd at a socket has loaded. It changes nothing there.
func Ask(ctx context.Context, address string) (*Daemon, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	pid, err := listenerPID(ctx, address)
	if err != nil {
		return nil, err
	}
	conn, err := Connect(address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()

	daemon := &Daemon{PID: pid}
	err = daemon.askCRI(ctx, cri.NewRuntimeServiceClient(conn))
	if err != nil && status.Code(err) != codes.Unimplemented {
		return nil, err
	}
	return daemon, nil
}

// askCRI takes the handlers from the verbose status, in which containerd 1.6, 1.7 and 2 all give CRI's configuration.
// The status's own list of handlers is empty before containerd 2, and has only their names and features.
func (d *Daemon) askCRI(ctx context.Context, client cri.RuntimeServiceClient) error {
	response, err := client.Status(ctx, &cri.StatusRequest{Verbose: true})
	if err != nil {
		return err
	}
	var config struct {
		Containerd        struct{ Runtimes ctdconfig.Handlers }
		ContainerdRootDir string
	}
	if err := json.Unmarshal([]byte(response.GetInfo()["config"]), &config); err != nil {
		return fmt.Errorf("CRI's status lacks containerd's configuration: %w", err)
	}

	ready := &cri.PodSandboxFilter{State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY}}
	pods, err := client.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: ready})
	if err != nil {
		return err
	}
	version, err := client.Version(ctx, &cri.VersionRequest{})
	if err != nil {
		return err
	}
	d.CRI = true
	d.Version = version.GetRuntimeVersion()
	d.Runtimes = config.Containerd.Runtimes
	d.Root = config.ContainerdRootDir
	d.HasPods = len(pods.GetItems()) > 0
	return nil
}

// Connect returns a connection to the containerd at a socket, which the caller must close. The first call dials it.
func Connect(address string) (*grpc.ClientConn, error) {
	// A dialer of its own keeps gRPC from parsing the path as a URL, and from using a proxy.
	return grpc.NewClient("passthrough:///containerd",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx, address) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)))
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	var dialer net.Dialer
	return dialer.DialContext(ctx, "unix", address)
}

// listenerPID returns the process that listens on a socket.
func listenerPID(ctx context.Context, address string) (int, error) {
	conn, err := dial(ctx, address)
	if err != nil {
		return 0, err
	}
	defer conn.Close()

	file, err := conn.(*net.UnixConn).File()
	if err != nil {
		return 0, err
	}
	defer file.Close()

	peer, err := unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(peer.Pid), nil
}
