package integration

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
)

// forever is a script that stays until it is signalled.
const forever = "echo ready; while :; do sleep 0.1; done"

// buffer collects output while a test reads it.
type buffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}

// proc is a container's first process, or an exec.
type proc struct {
	containerd.Process
	n              *node
	stdout, stderr buffer
}

// box is a container that is removed when its test ends.
type box struct {
	proc
	container containerd.Container
	task      containerd.Task
}

// edit turns a function into a change of the spec.
func edit(change func(*specs.Spec)) oci.SpecOpts {
	return func(_ context.Context, _ oci.Client, _ *containers.Container, s *specs.Spec) error {
		change(s)
		return nil
	}
}

func bind(source, destination string, options ...string) oci.SpecOpts {
	return oci.WithMounts([]specs.Mount{{Type: "bind", Source: source, Destination: destination, Options: append([]string{"rbind"}, options...)}})
}

func annotate(key, value string) oci.SpecOpts {
	return oci.WithAnnotations(map[string]string{key: value})
}

// stockRuntimes are the peers, which a node can have in place of a backend.
var stockRuntimes = map[string]containerd.NewContainerOpts{
	"stock":       containerd.WithRuntime("io.containerd.runc.v2", nil),
	"stock-runsc": containerd.WithRuntime("io.containerd.runc.v2", &runcoptions.Options{BinaryName: "runsc", Root: "/run/peer"}),
	"gvisor-shim": containerd.WithRuntime("io.containerd.runsc.v1", nil),
}

// define makes a container of a shell script, with no task yet.
func (n *node) define(id, script string, opts ...oci.SpecOpts) *box {
	runtime := containerd.WithRuntime(runtimeName, nil)
	if n.policy != "" {
		runtime = containerd.WithRuntime(runtimeName, &runtimeoptions.Options{ConfigPath: n.policy})
	}
	if stock := stockRuntimes[n.backend]; stock != nil {
		runtime = stock
	}
	image := containerd.NewImage(n.client, n.image.Metadata()) // containerd may have been restarted
	base := []oci.SpecOpts{oci.WithImageConfig(image), oci.WithProcessArgs("sh", "-c", script), oci.WithCgroup(cgroupRoot + "/" + id)}
	c, err := n.client.NewContainer(n.ctx, id, runtime, containerd.WithNewSnapshot(id, image), containerd.WithNewSpec(append(base, opts...)...))
	require.NoError(n, err)
	b := &box{proc: proc{n: n}, container: c}
	n.Cleanup(b.remove)
	return b
}

// remove goes through the daemon's present client, since it may have been restarted.
func (b *box) remove() {
	c, err := b.n.client.LoadContainer(b.n.ctx, b.container.ID())
	if err != nil {
		return
	}
	if task, err := c.Task(b.n.ctx, nil); err == nil {
		_, err = task.Delete(b.n.ctx, containerd.WithProcessKill)
		require.NoError(b.n, err)
	}
	require.NoError(b.n, c.Delete(b.n.ctx, containerd.WithSnapshotCleanup))
}

func (p *proc) streams(stdin io.Reader, opts ...cio.Opt) cio.Creator {
	return cio.NewCreator(append(opts, cio.WithStreams(stdin, &p.stdout, &p.stderr))...)
}

func (b *box) create(creator cio.Creator) (err error) {
	if creator == nil {
		creator = b.streams(nil)
	}
	b.task, err = b.container.NewTask(b.n.ctx, creator)
	b.Process = b.task
	return err
}

func (b *box) start(creator cio.Creator) *box {
	b.n.Helper()
	require.NoError(b.n, b.create(creator))
	require.NoError(b.n, b.Start(b.n.ctx))
	return b
}

// serve starts a container that stays, and waits until it is running its script.
func (n *node) serve(opts ...oci.SpecOpts) *box {
	n.Helper()
	b := n.define(newID(), forever, opts...).start(nil)
	b.await("ready")
	return b
}

// run runs a script to its end, and removes its container.
func (n *node) run(script string, opts ...oci.SpecOpts) result {
	n.Helper()
	b := n.define(newID(), script, opts...).start(nil)
	defer b.remove()
	return b.finish()
}

// refusal returns the error for a container that must be refused by the given check.
func (n *node) refusal(check string, opts ...oci.SpecOpts) string {
	n.Helper()
	return n.requireRefused(check, n.define(newID(), "true", opts...).create(nil))
}

func (n *node) requireRefused(check string, err error) string {
	n.Helper()
	require.ErrorContains(n, err, "["+check+"]")
	if n.program == "containerd" { // 1.x passes on no such code
		require.ErrorIs(n, err, errdefs.ErrPermissionDenied)
	}
	require.NotContains(n, err.Error(), "\n")
	require.NotContains(n, err.Error(), `"`)
	return err.Error()
}

func (p *proc) await(text string) {
	p.n.Helper()
	eventually(p.n, "the output "+text, func() bool { return strings.Contains(p.stdout.String(), text) })
}

// wait returns the exit code.
func (p *proc) wait() int {
	p.n.Helper()
	exited, err := p.Wait(p.n.ctx)
	require.NoError(p.n, err)
	select {
	case exit := <-exited:
		require.NoError(p.n, exit.Error())
		return int(exit.ExitCode())
	case <-time.After(patience):
		require.FailNow(p.n, "the process did not exit", "its output: %s %s", p.stdout.String(), p.stderr.String())
		return 0
	}
}

// finish waits for the process, and deletes it.
func (p *proc) finish() result {
	p.n.Helper()
	code := p.wait()
	if streams := p.IO(); streams != nil {
		streams.Wait()
	}
	deleted, err := p.Delete(p.n.ctx)
	require.NoError(p.n, err)
	require.EqualValues(p.n, code, deleted.ExitCode())
	return result{p.stdout.String(), p.stderr.String(), code}
}

func (p *proc) signal(sig syscall.Signal, opts ...containerd.KillOpts) {
	p.n.Helper()
	require.NoError(p.n, p.Kill(p.n.ctx, sig, opts...))
}

func (p *proc) status() containerd.ProcessStatus {
	status, err := p.Status(p.n.ctx)
	require.NoError(p.n, err)
	return status.Status
}

// addExec asks for a further process that is like the first, but for change.
func (b *box) addExec(script string, stdin io.Reader, change func(*specs.Process)) (*proc, error) {
	spec, err := b.container.Spec(b.n.ctx)
	require.NoError(b.n, err)
	spec.Process.Args, spec.Process.Terminal = []string{"sh", "-c", script}, false
	if change != nil {
		change(spec.Process)
	}
	p := &proc{n: b.n}
	creator := p.streams(stdin)
	if spec.Process.Terminal {
		creator = p.streams(stdin, cio.WithTerminal)
	}
	p.Process, err = b.task.Exec(b.n.ctx, "x"+newID(), spec.Process, creator)
	return p, err
}

func (b *box) startExec(script string, stdin io.Reader, change func(*specs.Process)) *proc {
	b.n.Helper()
	p, err := b.addExec(script, stdin, change)
	require.NoError(b.n, err)
	require.NoError(b.n, p.Start(b.n.ctx))
	return p
}

func (b *box) exec(script string) result {
	b.n.Helper()
	return b.startExec(script, nil, nil).finish()
}

// shimPid returns the PID of the shim that serves the container.
func (b *box) shimPid() int {
	var stored struct{ Shim struct{ Pid int } }
	require.NoError(b.n, json.Unmarshal([]byte(read(b.bundle()+"/bulkhead.json")), &stored))
	require.Contains(b.n, read(fmt.Sprintf("/proc/%d/cmdline", stored.Shim.Pid)), "bulkhead-resident")
	return stored.Shim.Pid
}

func (b *box) bundle() string {
	return filepath.Join(b.n.state(), "io.containerd.runtime.v2.task", b.n.namespace, b.container.ID())
}

// killShim ends the shim as a crash would, and waits for containerd to clean up after it.
func (b *box) killShim() {
	require.NoError(b.n, syscall.Kill(b.shimPid(), syscall.SIGKILL))
	eventually(b.n, "containerd to drop the task", func() bool {
		_, err := b.container.Task(b.n.ctx, nil)
		return errdefs.IsNotFound(err) && read(b.bundle()+"/config.json") == ""
	})
}
