package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAShimThatContainerdAbandonedDuringCreateGoesAway(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		reached := filepath.Join(t.TempDir(), "reached")
		hook := script(t, t.TempDir()+"/hook", "touch "+reached+"; sleep 1000")
		n := newNode(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile(backend, "hooks.allow = ['"+hook+"']")
		before := processes()
		b := n.define(newID(), "true", edit(func(s *specs.Spec) { s.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: hook}}} }))
		created := make(chan error)
		go func() { created <- b.create(cio.NullIO) }()
		eventually(t, "the hook", func() bool { return must(filepath.Glob(reached)) != nil })
		n.stop(syscall.SIGKILL)
		require.Error(t, <-created)
		eventually(t, "the shim and the hook to go", func() bool {
			return !slices.ContainsFunc(processes(), func(p string) bool { return !slices.Contains(before, p) })
		})
		n.start(t)
		assert.Equal(t, "create failed", n.exitRecord(b.container.ID()).Reason)
	})
}

func TestAFailedStartIsGoneAfterARestartOfContainerd(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		n := newNode(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile(backend, "")
		// runc finds the program at Create, and the others look at Start.
		dir := t.TempDir()
		b := n.define(newID(), "", bind(dir, "/data"), edit(func(s *specs.Spec) { s.Process.Args = []string{"/data/program"} }))
		script(t, dir+"/program", "")
		require.NoError(t, b.create(cio.NullIO))
		require.NoError(t, os.Remove(dir+"/program"))
		if b.Start(n.ctx) == nil {
			require.NotZero(t, b.wait())
		}
		n.stop(syscall.SIGKILL)
		n.start(t)
		b.remove()
		assert.Zero(t, n.define(b.container.ID(), "true").start(nil).finish().code)
	})
}

func TestASandboxOutlivesABadPolicyAndAnUpgrade(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		prefix := t.TempDir()
		install := func() {
			shell(t, "cp --remove-destination "+binDir+"/bulkhead* "+binDir+"/containerd-shim-bulkhead-v1 "+prefix+"; ln -sf "+binDir+"/guest "+prefix)
		}
		install()
		n := newNode(t, ownDaemon(t, &daemon{program: "containerd", env: []string{"PATH=" + prefix + ":" + os.Getenv("PATH")}}), "default").withProfile(backend, "")
		ended, crashed := n.serve(), n.serve()
		write(t, n.policy, "version = ")
		install()
		n.refusal("policy.invalid")
		assert.Equal(t, result{stdout: "still here\n"}, ended.exec("echo still here"))
		ended.signal(syscall.SIGKILL)
		assert.Equal(t, 137, ended.finish().code)
		crashed.killShim()
		assert.Equal(t, "shim lost", n.exitRecord(crashed.ID()).Reason)
	})
}

func TestDoctorFixesWhatNobodyWillCleanUp(t *testing.T) {
	onBackends(t, func(t *testing.T, backend string) {
		n := newNode(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile(backend, "")
		data := filepath.Dir(write(t, t.TempDir()+"/file", "the user's"))
		// One that has not started still has the user's folder pinned.
		healthy, lost := n.serve(), n.define(newID(), forever, bind(data, "/data"))
		require.NoError(t, lost.create(cio.NullIO))
		shim, bundle := lost.shimPid(), lost.bundle()
		n.stop(syscall.SIGKILL)
		require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
		require.NoError(t, unix.Unmount(bundle+"/rootfs", unix.MNT_DETACH))
		require.NoError(t, os.RemoveAll(bundle))
		draft, snapshot := "/var/cache/bulkhead/wasm/draft-1", "/var/cache/bulkhead/snapshots/old/0"
		write(t, draft+"/code", "half")
		write(t, snapshot+"/memory", "half")
		require.NoError(t, os.Chtimes(draft, time.Time{}, time.Now().Add(-time.Hour)))
		n.start(t)

		doctor := func(flags ...string) string {
			return command(nil, "bulkhead", append([]string{"doctor", "--policy", n.policy}, flags...)...).stdout
		}
		found, fixed := doctor(), doctor("--fix")
		for _, what := range []string{"the container default/" + lost.ID() + ",", "the half-made " + draft, "the half-made " + snapshot} {
			assert.Contains(t, found, "leftovers: "+what)
			assert.Contains(t, fixed, "leftovers: removed "+what)
		}
		assert.NotContains(t, fixed, "default/"+healthy.ID()+",")
		assert.NoDirExists(t, "/run/bulkhead/default/"+lost.ID())
		assert.Equal(t, "the user's", read(data+"/file"))
		assert.Equal(t, "shim lost", n.exitRecord(lost.ID()).Reason)
		assert.NotEmpty(t, read(fmt.Sprintf("/proc/%d/cmdline", healthy.Pid())))
	})
}

func TestADamagedRecordIsReplacedByItsSpare(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		shim, file := b.shimPid(), b.bundle()+"/bulkhead.json"
		for _, damage := range []string{"", "{}", `{"version": "one"}`, read(file)[:50]} {
			write(t, file, damage)
			got := command(nil, "bulkhead", "ps")
			assert.Zero(t, got.code, got.stderr)
			assert.Regexp(t, fmt.Sprintf(`default +%s .* running +%d `, b.ID(), b.Pid()), got.stdout)
		}
		require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
		eventually(t, "the clean-up", func() bool { return read(b.bundle()+"/config.json") == "" })
		assert.Equal(t, "shim lost", n.exitRecord(b.ID()).Reason)
	})
}

func TestDoctorFixesAContainerWhoseRecordIsDamaged(t *testing.T) {
	needBackend(t, "runc")
	n := newNode(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile("runc", "")
	b := n.serve()
	shim := b.shimPid()
	n.stop(syscall.SIGKILL)
	require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
	write(t, b.bundle()+"/bulkhead.json", "{")
	fixed := command(nil, "bulkhead", "doctor", "--policy", n.policy, "--fix").stdout
	assert.Contains(t, fixed, "leftovers: removed the container default/"+b.ID()+",")
	assert.Empty(t, read(fmt.Sprintf("/proc/%d/cmdline", b.Pid())))
	n.start(t)
}
