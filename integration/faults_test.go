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
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var (
	faultsFlag = flag.Int("faults", 0, "how many faults to inject on each backend; 0 is each kind once")
	seedFlag   = flag.Uint64("seed", 1, "chooses the faults' steps and moments")
)

// lifecycleSteps are the steps of a round. Its container floods stdout, which nobody may be reading.
var lifecycleSteps = []struct {
	name string
	do   func(r *round) error
}{
	{"create", func(r *round) (err error) {
		r.task, err = r.meta.NewTask(r.ctx, r.stdio)
		return err
	}},
	{"start", func(r *round) error { return r.task.Start(r.ctx) }},
	{"exec", func(r *round) error { return r.workload.use(r) }},
	{"delete", func(r *round) error {
		_, err := r.task.Delete(r.ctx, containerd.WithProcessKill)
		return err
	}},
}

// faultWorkload is what the rounds on a backend run.
type faultWorkload struct {
	backend, settings string
	// program returns one round's process. The directory data is mounted at /data.
	program func(t testing.TB, data string) oci.SpecOpts
	// use is the step between start and delete.
	use func(r *round) error
}

// shellWorkload is that of the backends that run Linux programs.
func shellWorkload(backend string) faultWorkload {
	workload := faultWorkload{
		backend: backend,
		program: func(testing.TB, string) oci.SpecOpts {
			return oci.WithProcessArgs("sh", "-c", "head -c 300000 /dev/zero; exec sleep 1000")
		},
		use: (*round).execTouch,
	}
	if backend != "external" {
		workload.settings = "network.egress = 'public'\nmonitor.events = ['exec']"
	}
	return workload
}

func (r *round) execTouch() error {
	p, err := r.task.Exec(r.ctx, "x", &specs.Process{
		Args:         []string{"/bin/touch", "/written", "/data/written"},
		Cwd:          "/",
		Capabilities: &specs.LinuxCapabilities{},
	}, cio.NullIO)
	if err != nil {
		return err
	}
	exited, err := p.Wait(r.ctx)
	if err != nil {
		return err
	}
	if err := p.Start(r.ctx); err != nil {
		return err
	}
	<-exited
	_, err = p.Delete(r.ctx)
	return err
}

// fault is injected during a step, or prepared before the first step.
type fault struct {
	name    string
	inject  func(r *round)
	prepare func(r *round)
	// hangs is whether a round may have to sit out one of the shim's timeouts.
	hangs bool
}

var faults = []fault{
	{name: "kill the shim", inject: func(r *round) { r.signal(syscall.SIGKILL, true) }},
	{name: "kill containerd", inject: func(r *round) {
		_ = r.cmd.Process.Kill()
		r.restore = func() {
			r.stop(syscall.SIGKILL)
			r.start(r.TB)
		}
	}},
	{name: "kill a backend process", inject: func(r *round) { r.signal(syscall.SIGKILL, false) }},
	{name: "kill the proxy", inject: func(r *round) { r.killProxy() }},
	{name: "cancel the request", inject: func(r *round) { r.cancel() }},
	{name: "fill the state disk", inject: func(r *round) { r.fillDisk("/run") }},
	{name: "fill the log disk", inject: func(r *round) { r.fillDisk(filepath.Dir(r.auditLog)) }},
	{name: "fill the snapshot disk", inject: func(r *round) { r.fillDisk(r.snapshots) }},
	{name: "hang a backend process", hangs: true, inject: func(r *round) {
		r.signal(syscall.SIGSTOP, false)
		r.cancelWhenOverdue()
	}},
	{name: "hang a hook", hangs: true, prepare: func(r *round) {
		r.hooks.CreateRuntime = []specs.Hook{{Path: r.hangScript}}
	}},
	{name: "hang a logger", hangs: true, prepare: func(r *round) { r.stdio = cio.BinaryIO(r.hangScript, nil) }},
	{name: "never read stdout", hangs: true, prepare: func(r *round) {
		fifo := filepath.Join(r.TempDir(), "stdout")
		require.NoError(r, unix.Mkfifo(fifo, 0o600))
		unread := must(os.OpenFile(fifo, os.O_RDWR, 0))
		r.stdio = func(string) (cio.IO, error) { return cio.Load(cio.NewFIFOSet(cio.Config{Stdout: fifo}, nil)) }
		r.Cleanup(func() { _ = unread.Close() })
	}},
}

// faultHarness runs rounds on one backend, with a containerd and disks of its own.
type faultHarness struct {
	*host
	workload                    faultWorkload
	random                      *rand.Rand
	snapshots, hangScript, data string
	// stepDurations has how long each step takes with no fault.
	stepDurations []time.Duration
}

// round is one container's lifecycle, with one fault in it.
type round struct {
	*faultHarness
	ctx    context.Context
	cancel func()
	before []string
	meta   containerd.Container
	task   containerd.Task
	stdio  cio.Creator
	hooks  specs.Hooks
	// restore ends the fault.
	restore func()
}

func smallDisk(t testing.TB, dir string) string {
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=711"))
	writeFile(t, dir+"/first", "a tmpfs of size 0 has no limit")
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

func newFaultHarness(t testing.TB, workload faultWorkload) *faultHarness {
	d := &daemon{program: "containerd", dir: must(os.MkdirTemp("", "c"))}
	fh := &faultHarness{
		workload:   workload,
		random:     rand.New(rand.NewPCG(*seedFlag, 0)),
		snapshots:  smallDisk(t, d.dir+"/root/io.containerd.snapshotter.v1.overlayfs"),
		hangScript: writeScript(t, t.TempDir()+"/hang", "sleep 1000"), data: t.TempDir(),
	}
	logs := smallDisk(t, t.TempDir())
	writeFile(t, fh.data+"/kept/file", "the user's")
	fh.host = &host{
		TB:        t,
		daemon:    ownDaemon(t, d),
		ctx:       namespaces.WithNamespace(context.Background(), "default"),
		namespace: "default",
	}
	fh.image = d.image(fh.ctx, t, fh.namespace)
	settings := fmt.Sprintf("hooks.allow = [%q]\nloggers.allow = [%[1]q]\n", fh.hangScript)
	fh.withProfile(workload.backend, settings+workload.settings)
	fh.moveAuditLog(logs)
	for range 2 { // The first round warms the caches, and the second measures the steps.
		require.Empty(t, fh.runRound(fault{}, -1))
	}
	return fh
}

// runRound runs a round, and then does what an operator would. It returns what is wrong after that.
func (fh *faultHarness) runRound(f fault, at int) []string {
	r := &round{faultHarness: fh, before: hostResources(), stdio: cio.NullIO, restore: func() {}}
	r.ctx, r.cancel = context.WithTimeout(fh.ctx, waitTimeout)
	defer r.cancel()
	if f.prepare != nil {
		f.prepare(r)
		r.cancelWhenOverdue()
	}
	id := newID()
	program := oci.Compose(bind(fh.data, "/data"), fh.workload.program(fh, fh.data))
	c := fh.newContainer(id, "", program, editSpec(func(s *specs.Spec) { s.Hooks = &r.hooks }))
	r.meta = c.meta

	var injecting sync.WaitGroup
	var took []time.Duration
	for i, step := range lifecycleSteps {
		if i == at && f.inject != nil {
			delay := time.Duration(fh.random.Float64() * float64(fh.stepDurations[i]))
			injecting.Go(func() {
				time.Sleep(delay)
				f.inject(r)
			})
		}
		began := time.Now()
		err := step.do(r)
		took = append(took, time.Since(began))
		if err != nil {
			require.NotEmpty(fh, f.name, "%s failed with no fault: %v", step.name, err)
			break
		}
	}
	injecting.Wait()
	if f.name == "" {
		fh.stepDurations = took
	}

	r.restore()
	if err := r.deleteTask(id); err != nil {
		return []string{"the task cannot be deleted: " + err.Error()}
	}
	problems := leakedSince(r.before)
	if readFile(fh.data+"/kept/file") != "the user's" {
		problems = append(problems, "a file in the bound directory is lost")
	}
	c.remove()
	if len(problems) > 0 {
		return problems
	}

	again := fh.newContainer(id, "", program)
	if err := again.create(cio.NullIO); err != nil {
		problems = append(problems, "the ID is not free: "+err.Error())
	}
	again.remove()
	return append(problems, leakedSince(r.before)...)
}

// deleteTask tries again as the kubelet does, since containerd may still be cleaning up.
func (r *round) deleteTask(id string) (err error) {
	ctx, cancel := context.WithTimeout(r.host.ctx, waitTimeout)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		var task containerd.Task
		task, err = must(r.client.LoadContainer(r.host.ctx, id)).Task(ctx, nil)
		if errdefs.IsNotFound(err) {
			return nil
		}
		if err == nil {
			_, err = task.Delete(ctx, containerd.WithProcessKill)
		}
	}
	return errors.Join(err, ctx.Err())
}

// cancelWhenOverdue has the client cancel once a whole lifecycle should have been over.
func (r *round) cancelWhenOverdue() {
	limit := 200 * time.Millisecond
	for _, took := range r.stepDurations {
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
		isShim := strings.Contains(item, "bulkhead-resident") || strings.Contains(item, "containerd-shim-bulkhead") ||
			r.backend == "stock" && strings.Contains(item, "containerd-shim-")
		if isShim == shim && !slices.Contains(r.before, item) && !strings.HasSuffix(item, " delete ") {
			pids = append(pids, pid)
		}
	}
	// The number is always drawn, so that a seed gives the same sequence whatever processes there are.
	pick := r.random.IntN(1 << 20)
	if len(pids) > 0 {
		_ = syscall.Kill(pids[pick%len(pids)], sig)
	}
}

// killProxy kills the egress proxy, if this round has started one by now.
func (r *round) killProxy() {
	for _, item := range processes() {
		var pid int
		_, _ = fmt.Sscanf(item, "process /proc/%d", &pid)
		if readFile(fmt.Sprintf("/proc/%d/comm", pid)) == proxyName+"\n" && !slices.Contains(r.before, item) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}

// fillDisk shrinks one of the test's own disks to what is on it.
func (r *round) fillDisk(dir string) {
	resize := func(size string) error { return unix.Mount("", dir, "", unix.MS_REMOUNT, "size="+size) }
	for full := false; !full; {
		var disk unix.Statfs_t
		_ = unix.Statfs(dir, &disk)
		full = resize(fmt.Sprint(max(disk.Blocks-disk.Bfree, 1)*uint64(disk.Bsize))) == nil
	}
	r.restore = func() { require.NoError(r, resize("50%")) }
}

// runRounds runs rounds, and calls failed for each that goes wrong. Every kind of fault meets every step in turn.
func (fh *faultHarness) runRounds(kinds []fault, failed func(name string, problems []string)) (rounds int) {
	rounds = cmp.Or(*faultsFlag, len(kinds))
	first := fh.random.IntN(len(lifecycleSteps))
	for i := range rounds {
		lap, kind := i/len(kinds), i%len(kinds)
		f := kinds[kind]
		at := (first + kind + lap) % len(lifecycleSteps)
		began := time.Now()
		problems := fh.runRound(f, at)
		if took := time.Since(began); took > 10*time.Second {
			fh.Logf("fault %d, %s during %s, took %s", i, f.name, lifecycleSteps[at].name, took.Round(time.Second))
		}
		if len(problems) > 0 {
			failed(fmt.Sprintf("%d, %s during %s", i, f.name, lifecycleSteps[at].name), problems)
		}
	}
	return rounds
}

func requireFaultsLeaveNothing(t *testing.T, workload faultWorkload, kinds []fault) {
	fh := newFaultHarness(t, workload)
	rounds := fh.runRounds(kinds, func(name string, problems []string) {
		t.Errorf("after fault %s:\n%s\ncontainerd's log ends:\n%s", name, strings.Join(problems, "\n"), tail(fh.log(), 2500))
	})
	t.Logf("%d faults with seed %d", rounds, *seedFlag)
}

func TestFaultsLeaveNothing(t *testing.T) {
	injectsFaults(t)
	onBackends(t, func(t *testing.T, backend string) { requireFaultsLeaveNothing(t, shellWorkload(backend), faults) })
}

// BenchmarkFaults counts the same faults after which the stock shim leaves something.
func BenchmarkFaults(b *testing.B) {
	fh := newFaultHarness(b, shellWorkload("stock"))
	failures := 0
	rounds := fh.runRounds(faults, func(name string, problems []string) {
		failures++
		fmt.Printf("stock shim, fault %s: %.150s\n", name, problems[0])
	})
	b.ReportMetric(float64(rounds), "faults")
	b.ReportMetric(float64(failures), "left-something")
}
