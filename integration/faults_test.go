package integration

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var (
	faultsFlag = flag.Int("faults", 0, "how many faults to inject on each backend; 0 is each kind once")
	seedFlag   = flag.Uint64("seed", 1, "chooses the faults' steps and moments")
)

// life is the steps of a round. Its container floods stdout, which nobody may be reading.
var life = []struct {
	name string
	do   func(r *round) error
}{
	{"create", func(r *round) (err error) {
		r.task, err = r.container.NewTask(r.ctx, r.stdio)
		return err
	}},
	{"start", func(r *round) error { return r.task.Start(r.ctx) }},
	{"exec", func(r *round) error {
		p, err := r.task.Exec(r.ctx, "x", &specs.Process{Args: []string{"/bin/touch", "/written", "/data/written"}, Cwd: "/", Capabilities: &specs.LinuxCapabilities{}}, cio.NullIO)
		if err != nil {
			return err
		}
		exited, err := p.Wait(r.ctx)
		if err = errors.Join(err, p.Start(r.ctx)); err != nil {
			return err
		}
		<-exited
		_, err = p.Delete(r.ctx)
		return err
	}},
	{"delete", func(r *round) error {
		_, err := r.task.Delete(r.ctx, containerd.WithProcessKill)
		return err
	}},
}

// fault strikes during a step, or is arranged before the first.
type fault struct {
	name    string
	strike  func(r *round)
	arrange func(r *round)
}

var faults = []fault{
	{name: "kill the shim", strike: func(r *round) { r.signal(syscall.SIGKILL, true) }},
	{name: "kill containerd", strike: func(r *round) {
		_ = r.cmd.Process.Kill()
		r.mend = func() {
			r.stop(syscall.SIGKILL)
			r.start(r.TB)
		}
	}},
	{name: "kill a backend process", strike: func(r *round) { r.signal(syscall.SIGKILL, false) }},
	{name: "cancel the request", strike: func(r *round) { r.cancel() }},
	{name: "fill the state disk", strike: func(r *round) { r.fill("/run") }},
	{name: "fill the log disk", strike: func(r *round) { r.fill(filepath.Dir(r.auditLog)) }},
	{name: "fill the snapshot disk", strike: func(r *round) { r.fill(r.snapshots) }},
	{name: "hang a backend process", strike: func(r *round) {
		r.signal(syscall.SIGSTOP, false)
		r.giveUp()
	}},
	{name: "hang a hook", arrange: func(r *round) {
		r.hooks.CreateRuntime = []specs.Hook{{Path: r.hanger}}
	}},
	{name: "hang a logger", arrange: func(r *round) { r.stdio = cio.BinaryIO(r.hanger, nil) }},
	{name: "never read stdout", arrange: func(r *round) {
		fifo := filepath.Join(r.TempDir(), "stdout")
		require.NoError(r, unix.Mkfifo(fifo, 0o600))
		unread := must(os.OpenFile(fifo, os.O_RDWR, 0))
		r.stdio = func(string) (cio.IO, error) { return cio.Load(cio.NewFIFOSet(cio.Config{Stdout: fifo}, nil)) }
		r.Cleanup(func() { _ = unread.Close() })
	}},
}

// harness runs rounds on one backend, with a containerd and disks of its own.
type harness struct {
	*node
	random                  *rand.Rand
	snapshots, hanger, data string
	// took is how long each step takes with no fault.
	took []time.Duration
}

// round is one container's life, with one fault in it.
type round struct {
	*harness
	ctx       context.Context
	cancel    func()
	before    []string
	container containerd.Container
	task      containerd.Task
	stdio     cio.Creator
	hooks     specs.Hooks
	// mend ends the fault.
	mend func()
}

func smallDisk(t testing.TB, dir string) string {
	require.NoError(t, errors.Join(os.MkdirAll(dir, 0o700), unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=711")))
	write(t, dir+"/first", "a tmpfs of size 0 has no limit")
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

func newHarness(t testing.TB, backend string) *harness {
	d := &daemon{program: "containerd", dir: must(os.MkdirTemp("", "c"))}
	h := &harness{
		random: rand.New(rand.NewPCG(*seedFlag, 0)), snapshots: smallDisk(t, d.dir+"/root/io.containerd.snapshotter.v1.overlayfs"),
		hanger: script(t, t.TempDir()+"/hang", "sleep 1000"), data: t.TempDir(),
	}
	logs := smallDisk(t, t.TempDir())
	write(t, h.data+"/kept/file", "the user's")
	h.node = &node{TB: t, daemon: ownDaemon(t, d), ctx: namespaces.WithNamespace(context.Background(), "default"), namespace: "default"}
	h.image = d.image(h.ctx, t, h.namespace)
	settings := fmt.Sprintf("hooks.allow = [%q]\nloggers.allow = [%[1]q]\n", h.hanger)
	if backend != "external" {
		settings += "network.egress = 'public'\nmonitor.events = ['exec']"
	}
	h.withProfile(backend, settings)
	write(t, h.policy, strings.Replace(read(h.policy), h.auditLog, logs+"/audit.jsonl", 1))
	h.auditLog = logs + "/audit.jsonl"
	for range 2 { // the first fills the caches
		require.Empty(t, h.play(fault{}, -1))
	}
	return h
}

// play runs a round, and then does what an operator would. It returns what is wrong after that.
func (h *harness) play(f fault, at int) []string {
	r := &round{harness: h, before: footprint(), stdio: cio.NullIO, mend: func() {}}
	r.ctx, r.cancel = context.WithTimeout(h.ctx, patience)
	defer r.cancel()
	if f.arrange != nil {
		f.arrange(r)
		r.giveUp()
	}
	id := newID()
	b := h.define(id, "head -c 300000 /dev/zero; exec sleep 1000", bind(h.data, "/data"), edit(func(s *specs.Spec) { s.Hooks = &r.hooks }))
	r.container = b.container
	var striking sync.WaitGroup
	var took []time.Duration
	for i, step := range life {
		if i == at && f.strike != nil {
			delay := time.Duration(h.random.Float64() * float64(h.took[i]))
			striking.Go(func() {
				time.Sleep(delay)
				f.strike(r)
			})
		}
		began := time.Now()
		err := step.do(r)
		if took = append(took, time.Since(began)); err != nil {
			require.NotEmpty(h, f.name, "%s failed with no fault: %v", step.name, err)
			break
		}
	}
	if striking.Wait(); f.name == "" {
		h.took = took
	}
	r.mend()
	if err := r.deleteTask(id); err != nil {
		return []string{"the task cannot be deleted: " + err.Error()}
	}
	wrong := leftSince(r.before)
	if read(h.data+"/kept/file") != "the user's" {
		wrong = append(wrong, "a file in the bound folder is lost")
	}
	b.remove()
	if len(wrong) > 0 {
		return wrong
	}
	again := h.define(id, "true")
	if err := again.create(cio.NullIO); err != nil {
		wrong = append(wrong, "the ID is not free: "+err.Error())
	}
	again.remove()
	return append(wrong, leftSince(r.before)...)
}

// deleteTask tries again as the kubelet does, since containerd may still be cleaning up.
func (r *round) deleteTask(id string) (err error) {
	ctx, cancel := context.WithTimeout(r.node.ctx, patience)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		var task containerd.Task
		if task, err = must(r.client.LoadContainer(r.node.ctx, id)).Task(ctx, nil); errdefs.IsNotFound(err) {
			return nil
		} else if err == nil {
			_, err = task.Delete(ctx, containerd.WithProcessKill)
		}
	}
	return errors.Join(err, ctx.Err())
}

// giveUp has the client cancel once a whole life should have been over.
func (r *round) giveUp() {
	limit := 200 * time.Millisecond
	for _, took := range r.took {
		limit += took
	}
	time.AfterFunc(limit, r.cancel)
}

// signal picks among the processes that this round started: the shim, or one of the others.
func (r *round) signal(sig syscall.Signal, shim bool) {
	var pids []int
	for _, item := range processes() {
		var pid int
		_, _ = fmt.Sscanf(item, "process /proc/%d", &pid)
		isShim := strings.Contains(item, "bulkhead-resident") || strings.Contains(item, "containerd-shim-bulkhead") || r.backend == "stock" && strings.Contains(item, "containerd-shim-")
		if isShim == shim && !slices.Contains(r.before, item) && !strings.HasSuffix(item, " delete ") {
			pids = append(pids, pid)
		}
	}
	if pick := r.random.IntN(1 << 20); len(pids) > 0 {
		_ = syscall.Kill(pids[pick%len(pids)], sig)
	}
}

// fill shrinks one of the test's own disks to what is on it.
func (r *round) fill(dir string) {
	resize := func(size string) error { return unix.Mount("", dir, "", unix.MS_REMOUNT, "size="+size) }
	for full := false; !full; {
		var disk unix.Statfs_t
		_ = unix.Statfs(dir, &disk)
		full = resize(fmt.Sprint(max(disk.Blocks-disk.Bfree, 1)*uint64(disk.Bsize))) == nil
	}
	r.mend = func() { require.NoError(r, resize("50%")) }
}

// inject runs rounds, and calls failed for each that goes wrong. Every kind of fault meets every step in turn.
func (h *harness) inject(failed func(name string, wrong []string)) (rounds int) {
	rounds = cmp.Or(*faultsFlag, len(faults))
	first := h.random.IntN(len(life))
	for i := range rounds {
		f, at := faults[i%len(faults)], (first+i)%len(life)
		began := time.Now()
		wrong := h.play(f, at)
		if took := time.Since(began); took > 10*time.Second {
			h.Logf("fault %d, %s during %s, took %s", i, f.name, life[at].name, took.Round(time.Second))
		}
		if len(wrong) > 0 {
			failed(fmt.Sprintf("%d, %s during %s", i, f.name, life[at].name), wrong)
		}
	}
	return rounds
}

func TestFaultsLeaveNothing(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		h := newHarness(t, backend)
		t.Logf("%d faults with seed %d", h.inject(func(name string, wrong []string) {
			log := read(h.log())
			t.Errorf("after fault %s:\n%s\ncontainerd's log ends:\n%s", name, strings.Join(wrong, "\n"), log[max(0, len(log)-2500):])
		}), *seedFlag)
	})
}

// BenchmarkFaults counts the same faults after which the stock shim leaves something.
func BenchmarkFaults(b *testing.B) {
	h, failures := newHarness(b, "stock"), 0
	rounds := h.inject(func(name string, wrong []string) {
		failures++
		fmt.Printf("stock shim, fault %s: %.150s\n", name, wrong[0])
	})
	b.ReportMetric(float64(rounds), "faults")
	b.ReportMetric(float64(failures), "left-something")
}
