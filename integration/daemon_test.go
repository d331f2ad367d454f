package integration

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/require"
)

// daemon is a private containerd.
type daemon struct {
	program string
	// env is added to its environment, which the shims inherit.
	env []string
	// files are extra descriptors that it inherits, and so passes on to the shims.
	files []*os.File

	// cri is the CRI plugin's TOML settings. CRI is off if it is empty.
	// prepare may then change the configuration.
	cri     string
	prepare func(config string)
	// metrics is the address at which it serves Prometheus metrics, if any.
	metrics string

	dir     string
	cmd     *exec.Cmd
	client  *containerd.Client
	imports []string
}

var shared *daemon

// sharedDaemon serves every test that needs nothing special of containerd.
func sharedDaemon(t testing.TB) *daemon {
	if shared == nil {
		d := &daemon{program: "containerd"}
		d.start(t)
		shared = d
	}
	return shared
}

func stopSharedDaemon() {
	if shared != nil {
		shared.stop(syscall.SIGTERM)
	}
}

// ownDaemon starts d for one test.
func ownDaemon(t testing.TB, d *daemon) *daemon {
	d.start(t)
	t.Cleanup(func() { d.stop(syscall.SIGTERM) })
	return d
}

// socket and state are under /run, as on a host: their paths must stay short.
func (d *daemon) state() string  { return filepath.Join("/run", filepath.Base(d.dir)) }
func (d *daemon) socket() string { return filepath.Join(d.state(), "containerd.sock") }
func (d *daemon) log() string    { return filepath.Join(d.dir, "containerd.log") }

// writeConfig writes containerd's configuration, and returns its path.
func (d *daemon) writeConfig(t testing.TB) string {
	version, disableCRI := 2, `"io.containerd.grpc.v1.cri", `
	if d.cri != "" {
		version, disableCRI = 3, ""
	}
	// 5 s is containerd's default, which is too short in an emulated host.
	cleanupSeconds := scaled(5, 60)
	config := writeFile(t, filepath.Join(d.dir, "config.toml"), fmt.Sprintf(`version = %d
root = %q
state = %q
grpc.address = %q
metrics.address = %q
disabled_plugins = [%s"io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
timeouts = { "io.containerd.timeout.shim.cleanup" = "%ds" }
%s`, version, filepath.Join(d.dir, "root"), d.state(), d.socket(), d.metrics, disableCRI, cleanupSeconds, d.cri))
	if d.prepare != nil {
		d.prepare(config)
	}
	return config
}

// start starts containerd, or starts it again with the same state, and waits until it serves.
func (d *daemon) start(t testing.TB) {
	var err error
	if d.dir == "" {
		d.dir, err = os.MkdirTemp("", "c")
		require.NoError(t, err)
		require.NoError(t, os.Chmod(d.dir, 0o711))
	}
	config := d.writeConfig(t)

	log, err := os.OpenFile(d.log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(t, err)
	defer log.Close()
	d.cmd = exec.Command(filepath.Join(toolsDir, d.program), "--config", config)
	d.cmd.Env = append(os.Environ(), d.env...)
	d.cmd.ExtraFiles = d.files
	d.cmd.Stdout = log
	d.cmd.Stderr = log
	require.NoError(t, d.cmd.Start())

	eventually(t, "containerd's socket", func() bool {
		conn, err := net.Dial("unix", d.socket())
		return err == nil && conn.Close() == nil
	})
	d.client, err = containerd.New(d.socket(), containerd.WithTimeout(waitTimeout))
	require.NoError(t, err)
	eventually(t, "containerd to serve", func() bool {
		serving, _ := d.client.IsServing(context.Background())
		return serving
	})
}

func (d *daemon) stop(sig syscall.Signal) {
	_ = d.client.Close()
	_ = d.cmd.Process.Signal(sig)
	_ = d.cmd.Wait()
}

// image returns the test image, which it imports into a namespace on first use.
func (d *daemon) image(ctx context.Context, t testing.TB, namespace string) containerd.Image {
	if !slices.Contains(d.imports, namespace) {
		got := runCommand(nil, "ctr", "--address", d.socket(), "--namespace", namespace,
			"image", "import", "--local", imageArchive)
		require.Zero(t, got.code, got.stderr)
		d.imports = append(d.imports, namespace)
	}
	image, err := d.client.GetImage(ctx, imageName)
	require.NoError(t, err)
	return image
}

// daemonWithPath returns a containerd that looks in dir first for shims and runtimes. It is not started yet.
func daemonWithPath(dir string) *daemon {
	return &daemon{program: "containerd", env: []string{"PATH=" + dir + ":" + os.Getenv("PATH")}}
}
