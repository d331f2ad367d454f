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
	slowUnderEmulation(t)
	onBackends(t, func(t *testing.T, backend string) {
		reached := filepath.Join(t.TempDir(), "reached")
		hook := writeScript(t, t.TempDir()+"/hook", "touch "+reached+"; sleep 1000")
		h := newHost(t, ownDaemon(t, &daemon{program: "containerd"}), "default").
			withProfile(backend, "hooks.allow = ['"+hook+"']")
		before := processes()
		c := h.newContainer(newID(), "true", editSpec(func(s *specs.Spec) {
			s.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: hook}}}
		}))
		created := make(chan error)
		go func() { created <- c.create(cio.NullIO) }()
		eventually(t, "the hook", func() bool { return must(filepath.Glob(reached)) != nil })
		h.stop(syscall.SIGKILL)
		require.Error(t, <-created)
		eventually(t, "the shim and the hook to go", func() bool {
			return !slices.ContainsFunc(processes(), func(p string) bool { return !slices.Contains(before, p) })
		})
		h.start(t)
		assert.Equal(t, "create failed", h.exitRecord(c.meta.ID()).Reason)
	})
}

func TestAFailedStartIsGoneAfterARestartOfContainerd(t *testing.T) {
	slowUnderEmulation(t)
	onBackends(t, func(t *testing.T, backend string) {
		h := newHost(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile(backend, "")
		// runc finds the program at Create, and the others look at Start.
		dir := t.TempDir()
		c := h.newContainer(newID(), "", bind(dir, "/data"), editSpec(func(s *specs.Spec) {
			s.Process.Args = []string{"/data/program"}
		}))
		writeScript(t, dir+"/program", "")
		require.NoError(t, c.create(cio.NullIO))
		require.NoError(t, os.Remove(dir+"/program"))
		startErr := c.Start(h.ctx)
		if startErr == nil {
			require.NotZero(t, c.wait())
		}
		h.stop(syscall.SIGKILL)
		h.start(t)
		c.remove()
		assert.Zero(t, h.newContainer(c.meta.ID(), "true").start(nil).finish().code)
	})
}

func TestASandboxOutlivesABadPolicyAndAnUpgrade(t *testing.T) {
	slowUnderEmulation(t)
	onBackends(t, func(t *testing.T, backend string) {
		prefix := t.TempDir()
		install := func() {
			shell(t, "cp --remove-destination "+binDir+"/bulkhead* "+binDir+"/containerd-shim-bulkhead-v1 "+prefix+
				"; ln -sf "+binDir+"/guest "+prefix)
		}
		install()
		h := newHost(t, ownDaemon(t, daemonWithPath(prefix)), "default").withProfile(backend, "")
		ended := h.startIdle()
		crashed := h.startIdle()
		writeFile(t, h.policy, "version = ")
		install()
		h.requireCreateRefused("policy.invalid")
		assert.Equal(t, result{stdout: "still here\n"}, ended.exec("echo still here"))
		ended.signal(syscall.SIGKILL)
		assert.Equal(t, 137, ended.finish().code)
		crashed.killShim()
		assert.Equal(t, "shim lost", h.exitRecord(crashed.ID()).Reason)
	})
}

func TestDoctorFixesWhatNobodyWillCleanUp(t *testing.T) {
	slowUnderEmulation(t)
	onBackends(t, func(t *testing.T, backend string) {
		h := newHost(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile(backend, "")
		data := filepath.Dir(writeFile(t, t.TempDir()+"/file", "the user's"))
		// One that has not started still has the user's directory pinned.
		healthy := h.startIdle()
		lost := h.newContainer(newID(), runForever, bind(data, "/data"))
		require.NoError(t, lost.create(cio.NullIO))
		shim := lost.shimPid()
		bundle := lost.bundle()
		h.stop(syscall.SIGKILL)
		require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
		require.NoError(t, unix.Unmount(bundle+"/rootfs", unix.MNT_DETACH))
		require.NoError(t, os.RemoveAll(bundle))
		draft := "/var/cache/bulkhead/wasm/draft-1"
		snapshot := "/var/cache/bulkhead/snapshots/old/0"
		writeFile(t, draft+"/code", "half")
		writeFile(t, snapshot+"/memory", "half")
		require.NoError(t, os.Chtimes(draft, time.Time{}, time.Now().Add(-time.Hour)))
		h.start(t)

		doctor := func(flags ...string) string {
			return bulkhead(append([]string{"doctor", "--policy", h.policy}, flags...)...).stdout
		}
		found, fixed := doctor(), doctor("--fix")
		for _, what := range []string{
			"the container default/" + lost.ID() + ",", "the half-made " + draft, "the half-made " + snapshot,
		} {
			assert.Contains(t, found, "leftovers: "+what)
			assert.Contains(t, fixed, "leftovers: removed "+what)
		}
		assert.NotContains(t, fixed, "default/"+healthy.ID()+",")
		assert.NoDirExists(t, "/run/bulkhead/default/"+lost.ID())
		assert.Equal(t, "the user's", readFile(data+"/file"))
		assert.Equal(t, "shim lost", h.exitRecord(lost.ID()).Reason)
		assert.NotEmpty(t, readFile(fmt.Sprintf("/proc/%d/cmdline", healthy.Pid())))
	})
}

func TestADamagedRecordIsReplacedByItsBackup(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		shim := c.shimPid()
		file := c.bundle() + "/bulkhead.json"
		for _, damage := range []string{"", "{}", `{"version": "one"}`, readFile(file)[:50]} {
			writeFile(t, file, damage)
			got := bulkhead("ps")
			assert.Zero(t, got.code, got.stderr)
			assert.Regexp(t, fmt.Sprintf(`default +%s .* running +%d `, c.ID(), c.Pid()), got.stdout)
		}
		require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
		c.awaitCleanup()
		assert.Equal(t, "shim lost", h.exitRecord(c.ID()).Reason)
	})
}

func TestDoctorFixesAContainerWhoseRecordIsDamaged(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc")
	h := newHost(t, ownDaemon(t, &daemon{program: "containerd"}), "default").withProfile("runc", "")
	c := h.startIdle()
	shim := c.shimPid()
	h.stop(syscall.SIGKILL)
	require.NoError(t, syscall.Kill(shim, syscall.SIGKILL))
	writeFile(t, c.bundle()+"/bulkhead.json", "{")
	fixed := bulkhead("doctor", "--policy", h.policy, "--fix").stdout
	assert.Contains(t, fixed, "leftovers: removed the container default/"+c.ID()+",")
	assert.Empty(t, readFile(fmt.Sprintf("/proc/%d/cmdline", c.Pid())))
	h.start(t)
}
