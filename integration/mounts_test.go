package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// canaryDirectory returns a protected directory of the test's own, with a canary in it.
func canaryDirectory(t testing.TB) string {
	dir := filepath.Join(t.TempDir(), ".ssh")
	writeFile(t, filepath.Join(dir, "file"), "canary\n")
	return dir
}

func TestBindsAreLiveBothWaysAndReadOnlyHolds(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		work := t.TempDir()
		reference := t.TempDir()
		single := writeFile(t, filepath.Join(t.TempDir(), "single"), "one\n")
		c := h.startIdle(bind(work, "/work"), bind(reference, "/work/reference", "ro"), bind(single, "/etc/single"),
			bind(work, "/var/run/linked"))
		writeFile(t, filepath.Join(work, "in"), "from the host\n")
		assert.Equal(t, result{stdout: "from the host\nfrom the host\none\n"},
			c.exec("cat /work/in /run/linked/in /etc/single; echo from inside >/work/out; echo two >>/etc/single"))
		eventually(t, "the writes", func() bool {
			return readFile(work+"/out") == "from inside\n" && readFile(single) == "one\ntwo\n"
		})
		assert.Contains(t, c.exec("touch /work/reference/file").stderr, "Read-only")
		assert.NotContains(t, readFile("/proc/self/mountinfo"), "/pins", "the pins go when the container has started")
	})
}

func TestCommonReadOnlyMountsOfHostFilesAreAdmitted(t *testing.T) {
	writeFile(t, "/etc/ssl/certs/bulkhead-test.pem", "certificate\n")
	onEachBackend(t, "", func(t *testing.T, h *host) {
		got := h.run("cat /certs/bulkhead-test.pem /masked", bind("/etc/ssl/certs", "/certs", "ro"),
			bind("/etc/hosts", "/etc/hosts", "ro"), bind("/dev/null", "/masked"))
		assert.Equal(t, result{stdout: "certificate\n"}, got)
		assert.Contains(t, h.requireCreateRefused("mount.protected", bind("/etc/ssl/certs", "/certs")),
			"mount it read-only")
	})
}

func TestAProtectedPathIsRefusedByAnyOfItsNames(t *testing.T) {
	alias := filepath.Join(t.TempDir(), "alias")
	holder := t.TempDir()
	writeFile(t, "/etc/cron.d/canary", "")
	mountForTest(t, "/etc/cron.d", alias, "", unix.MS_BIND, "")
	mountForTest(t, canaryDirectory(t), filepath.Join(holder, "deep", "down"), "", unix.MS_BIND, "")
	onEachBackend(t, "", func(t *testing.T, h *host) {
		for source, want := range map[string]string{
			alias:                  "a bind of /etc/cron.d",
			holder:                 "holds the mount " + holder + "/deep/down",
			filepath.Dir(h.policy): "bulkhead's policy",
			binDir:                 "bulkhead's programs",
			h.dir:                  "containerd's state",
			h.state() + "/./":      "containerd's state",
		} {
			assert.Contains(t, h.requireCreateRefused("mount.protected", bind(source, "/data", "ro")), want)
		}
		h.requireCreateRefused("path.unresolved", bind("/proc/1/root"+holder, "/data"))
		h.requireCreateRefused("path.unresolved", bind(holder+"/missing", "/data"))
	})
}

func TestASourceSwappedForASymlinkNeverShowsTheCanary(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		work := t.TempDir()
		source := filepath.Join(work, "source")
		spare := filepath.Join(work, "spare")
		writeFile(t, filepath.Join(source, "file"), "harmless\n")
		require.NoError(t, os.Symlink(canaryDirectory(t), spare))
		stop := make(chan struct{})
		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			for !received(stop) {
				assert.NoError(t, unix.Renameat2(unix.AT_FDCWD, source, unix.AT_FDCWD, spare, unix.RENAME_EXCHANGE))
			}
		}()
		defer func() {
			close(stop)
			<-stopped
		}()

		// The script answers with its exit code. When a Create fails, containerd's client closes its FIFOs from two
		// goroutines, and one of them can reach another container's FIFO through a reused descriptor, and end its output.
		const sawHarmlessFile = 7
		script := fmt.Sprintf(`[ "$(cat /data/file)" = harmless ] && exit %d`, sawHarmlessFile)

		var ran, refused atomic.Int64
		inParallel(scaled(500, 6), scaled(4, 1), func(int) {
			c := h.newContainer(newID(), script, bind(source, "/data"))
			defer c.remove()
			if err := c.create(cio.NullIO); err != nil {
				assert.ErrorContains(t, err, "[mount.protected]")
				refused.Add(1)
			} else if assert.NoError(t, c.Start(h.ctx)) {
				assert.Equal(t, sawHarmlessFile, c.finish().code)
				ran.Add(1)
			}
		})
		t.Logf("%d ran, %d were refused", ran.Load(), refused.Load())
		if !testing.Short() {
			assert.True(t, ran.Load() > 0 && refused.Load() > 0, "the swap must have gone both ways")
		}
	})
}

func TestKillingTheShimWhileMountsArePinnedHarmsNothing(t *testing.T) {
	// systemd makes every mount shared, and then an unmount can spread.
	for name, propagation := range map[string]uintptr{"private": unix.MS_PRIVATE, "shared": unix.MS_SHARED} {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, unix.Mount("", "/", "", propagation|unix.MS_REC, ""))
			defer func() { assert.NoError(t, unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, "")) }()
			work := t.TempDir()
			mountForTest(t, "tmpfs", filepath.Join(work, "sub"), "tmpfs", 0, "")
			files := []string{writeFile(t, work+"/file", "kept"), writeFile(t, work+"/sub/file", "kept")}

			onEachBackend(t, "waive = ['mount.propagation']", func(t *testing.T, h *host) {
				mounts := []oci.SpecOpts{bind(work, "/work"), bind(files[0], "/file")}
				if h.usesHostKernel() {
					mounts = append(mounts, bind(work, "/shared", "rshared"))
				}
				c := h.newContainer(newID(), "true", mounts...)
				require.NoError(t, c.create(nil))
				require.Contains(t, readFile("/proc/self/mountinfo"), "/pins/0/sub")
				c.killShim()
				assert.Equal(t, result{stdout: "kept"}, h.run("cat /work/sub/file", mounts[:2]...))

				for _, file := range files {
					assert.Equal(t, "kept", readFile(file))
				}
				assert.Equal(t, 1, strings.Count(readFile("/proc/self/mountinfo"), " "+work+"/sub "))
			})
		})
	}
}

// busyboxRoot returns an unpacked image for root.path, with the given symlinks in it.
func busyboxRoot(t testing.TB, links map[string]string) oci.SpecOpts {
	root := t.TempDir()
	made := runCommand(nil, "sh", "-c",
		`mkdir $1/bin && cp "$(command -v busybox)" $1/bin && $1/bin/busybox --install $1/bin`, "", root)
	require.Zero(t, made.code, made.stderr)
	writeScript(t, root+"/bin/script", "echo script")
	require.NoError(t, os.Chmod(writeFile(t, root+"/bin/overwrite", "#!/proc/self/exe\n"), 0o755))
	for name, target := range links {
		require.NoError(t, os.Symlink(target, filepath.Join(root, name)))
	}
	return oci.WithRootFSPath(root)
}

func TestARootThatTheClientMountedTakesExecsAndKeepsWrites(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle(busyboxRoot(t, nil))
		assert.Equal(t, result{}, c.exec("echo kept >/file"))
		c.signal(syscall.SIGKILL)
		c.finish()
		assert.Equal(t, "kept\n", readFile(must(c.meta.Spec(h.ctx)).Root.Path+"/file"))
	})
}

func TestAnImagesSymlinksAreFollowedInsideIt(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		root := busyboxRoot(t, map[string]string{
			"escape": "/proc/self/fd/7",
			"self":   "../../proc/self/exe",
			"app":    "/bin",
			"data":   "/proc/sys",
			"loop":   "loop",
		})
		assert.Equal(t, result{stdout: "script\n"},
			h.run("", root, oci.WithProcessCwd("/app"), oci.WithProcessArgs("./script")))
		h.requireCreateRefused("process.cwd", root, oci.WithProcessCwd("/escape/../.."))
		h.requireCreateRefused("process.program", root, oci.WithProcessArgs("/self"))
		h.requireCreateRefused("process.program", root, oci.WithProcessArgs("overwrite"))
		h.requireCreateRefused("mount.proc", root, bind(t.TempDir(), "/data/kernel"))
		h.requireCreateRefused("path.unresolved", root, oci.WithProcessCwd("/loop"))
		h.requireCreateRefused("mount.proc", busyboxRoot(t, map[string]string{"proc": "/bin"}))
		h.requireCreateRefused("mount.dev", busyboxRoot(t, map[string]string{"dev": "/bin"}))
		h.requireCreateRefused("rootfs.protected", oci.WithRootFSPath(filepath.Dir(h.policy)))
	})
}
