package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/require"
)

// patience is how long a test waits for what must happen. It measures nothing.
const patience = 2 * time.Minute

// daemon is a private containerd.
type daemon struct {
	program string
	// env is added to its environment, which the shims inherit.
	env []string
	// files are left open in it, as a careless parent would.
	files []*os.File

	// cri is the settings of CRI, which is off without them. prepare may then change the configuration.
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

// socket and state are under /run, as on a node: their paths must stay short.
func (d *daemon) state() string  { return filepath.Join("/run", filepath.Base(d.dir)) }
func (d *daemon) socket() string { return filepath.Join(d.state(), "containerd.sock") }
func (d *daemon) log() string    { return filepath.Join(d.dir, "containerd.log") }

func (d *daemon) start(t testing.TB) {
	var err error
	if d.dir == "" {
		d.dir, err = os.MkdirTemp("", "c")
		require.NoError(t, err)
		require.NoError(t, os.Chmod(d.dir, 0o711))
	}
	config := filepath.Join(d.dir, "config.toml")
	version, off := 2, `"io.containerd.grpc.v1.cri", `
	if d.cri != "" {
		version, off = 3, ""
	}
	write(t, config, fmt.Sprintf(`version = %d
root = %q
state = %q
grpc.address = %q
metrics.address = %q
disabled_plugins = [%s"io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
timeouts = { "io.containerd.timeout.shim.cleanup" = "%ds" } # the default, but in an emulated host
%s`, version, filepath.Join(d.dir, "root"), d.state(), d.socket(), d.metrics, off, count(5, 60), d.cri))
	if d.prepare != nil {
		d.prepare(config)
	}
	log, err := os.OpenFile(d.log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(t, err)
	defer log.Close()
	d.cmd = exec.Command(filepath.Join(toolsDir, d.program), "--config", config)
	d.cmd.Env, d.cmd.ExtraFiles, d.cmd.Stdout, d.cmd.Stderr = append(os.Environ(), d.env...), d.files, log, log
	require.NoError(t, d.cmd.Start())
	eventually(t, "containerd's socket", func() bool {
		conn, err := net.Dial("unix", d.socket())
		return err == nil && conn.Close() == nil
	})
	d.client, err = containerd.New(d.socket(), containerd.WithTimeout(patience))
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
		result := command(nil, "ctr", "--address", d.socket(), "--namespace", namespace, "image", "import", "--local", imageArchive)
		require.Zero(t, result.code, result.stderr)
		d.imports = append(d.imports, namespace)
	}
	image, err := d.client.GetImage(ctx, imageName)
	require.NoError(t, err)
	return image
}

// result is how a program or a container ended.
type result struct {
	stdout, stderr string
	code           int
}

// command runs a program. One that cannot be run, or hangs, gets the code -1.
func command(stdin io.Reader, name string, args ...string) result {
	return commandWithin(5*patience, stdin, name, args...)
}

func commandWithin(limit time.Duration, stdin io.Reader, name string, args ...string) result {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, &stdout, &stderr
	if err := cmd.Run(); err != nil {
		if _, exited := errors.AsType[*exec.ExitError](err); !exited {
			return result{stderr: err.Error(), code: -1}
		}
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	within(t, patience, what, holds)
}

func within(t testing.TB, limit time.Duration, what string, holds func() bool) {
	t.Helper()
	// The pauses grow, so that asking takes little from a slow machine.
	for began := time.Now(); !holds(); time.Sleep(min(10*time.Millisecond+time.Since(began)/20, time.Second)) {
		require.Less(t, time.Since(began), limit, "gave up waiting for %s", what)
	}
}

func write(t testing.TB, path, text string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func script(t testing.TB, path, text string) string {
	t.Helper()
	require.NoError(t, os.Chmod(write(t, path, "#!/bin/sh\n"+text), 0o755))
	return path
}

// read returns a file's text, or nothing if it is missing.
func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}
