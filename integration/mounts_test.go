package integration

import (
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// mountFor mounts something until the test ends.
func mountFor(t testing.TB, source, target, fsType string, flags uintptr, data string) {
	require.NoError(t, os.MkdirAll(target, 0o755))
	require.NoError(t, unix.Mount(source, target, fsType, flags, data))
	t.Cleanup(func() { _ = unix.Unmount(target, unix.MNT_DETACH) })
}

// canaryFolder returns a protected folder of the test's own, with a canary in it.
func canaryFolder(t testing.TB) string {
	dir := filepath.Join(t.TempDir(), ".ssh")
	write(t, filepath.Join(dir, "file"), "canary\n")
	return dir
}

func TestBindsAreLiveBothWaysAndReadOnlyHolds(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		work, reference := t.TempDir(), t.TempDir()
		single := write(t, filepath.Join(t.TempDir(), "single"), "one\n")
		b := n.serve(bind(work, "/work"), bind(reference, "/work/reference", "ro"), bind(single, "/etc/single"), bind(work, "/var/run/linked"))
		write(t, filepath.Join(work, "in"), "from the node\n")
		assert.Equal(t, result{stdout: "from the node\nfrom the node\none\n"},
			b.exec("cat /work/in /run/linked/in /etc/single; echo from inside >/work/out; echo two >>/etc/single"))
		eventually(t, "the writes", func() bool { return read(work+"/out") == "from inside\n" && read(single) == "one\ntwo\n" })
		assert.Contains(t, b.exec("touch /work/reference/file").stderr, "Read-only")
		assert.NotContains(t, read("/proc/self/mountinfo"), "/pins", "the pins go when the container has started")
	})
}

func TestOrdinaryHabitsAreAdmitted(t *testing.T) {
	write(t, "/etc/ssl/certs/bulkhead-test.pem", "certificate\n")
	onEachBackend(t, "", func(t *testing.T, n *node) {
		got := n.run("cat /certs/bulkhead-test.pem /masked", bind("/etc/ssl/certs", "/certs", "ro"), bind("/etc/hosts", "/etc/hosts", "ro"), bind("/dev/null", "/masked"))
		assert.Equal(t, result{stdout: "certificate\n"}, got)
		assert.Contains(t, n.refusal("mount.protected", bind("/etc/ssl/certs", "/certs")), "mount it read-only")
	})
}

func TestAProtectedPathIsRefusedByAnyOfItsNames(t *testing.T) {
	alias, holder := filepath.Join(t.TempDir(), "alias"), t.TempDir()
	write(t, "/etc/cron.d/canary", "")
	mountFor(t, "/etc/cron.d", alias, "", unix.MS_BIND, "")
	mountFor(t, canaryFolder(t), filepath.Join(holder, "deep", "down"), "", unix.MS_BIND, "")
	onEachBackend(t, "", func(t *testing.T, n *node) {
		for source, want := range map[string]string{
			alias:                  "a bind of /etc/cron.d",
			holder:                 "holds the mount " + holder + "/deep/down",
			filepath.Dir(n.policy): "bulkhead's policy",
			binDir:                 "bulkhead's programs",
			n.dir:                  "containerd's state",
			n.state() + "/./":      "containerd's state",
		} {
			assert.Contains(t, n.refusal("mount.protected", bind(source, "/data", "ro")), want)
		}
		n.refusal("path.unresolved", bind("/proc/1/root"+holder, "/data"))
		n.refusal("path.unresolved", bind(holder+"/missing", "/data"))
	})
}

func TestASourceSwappedForASymlinkNeverShowsTheCanary(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		work := t.TempDir()
		source, spare := filepath.Join(work, "source"), filepath.Join(work, "spare")
		write(t, filepath.Join(source, "file"), "harmless\n")
		require.NoError(t, os.Symlink(canaryFolder(t), spare))
		stop, stopped := make(chan struct{}), make(chan struct{})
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

		var ran, refused atomic.Int64
		inParallel(count(500, 6), count(4, 1), func(int) {
			b := n.define(newID(), "cat /data/file", bind(source, "/data"))
			defer b.remove()
			if err := b.create(nil); err != nil {
				assert.ErrorContains(t, err, "[mount.protected]")
				refused.Add(1)
			} else if assert.NoError(t, b.Start(n.ctx)) {
				assert.Equal(t, result{stdout: "harmless\n"}, b.finish())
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
			mountFor(t, "tmpfs", filepath.Join(work, "sub"), "tmpfs", 0, "")
			files := []string{write(t, work+"/file", "kept"), write(t, work+"/sub/file", "kept")}

			onEachBackend(t, "waive = ['mount.propagation']", func(t *testing.T, n *node) {
				mounts := []oci.SpecOpts{bind(work, "/work"), bind(files[0], "/file")}
				if n.onRunc() {
					mounts = append(mounts, bind(work, "/shared", "rshared"))
				}
				b := n.define(newID(), "true", mounts...)
				require.NoError(t, b.create(nil))
				require.Contains(t, read("/proc/self/mountinfo"), "/pins/0/sub")
				b.killShim()
				assert.Equal(t, result{stdout: "kept"}, n.run("cat /work/sub/file", mounts[:2]...))

				for _, file := range files {
					assert.Equal(t, "kept", read(file))
				}
				assert.Equal(t, 1, strings.Count(read("/proc/self/mountinfo"), " "+work+"/sub "))
			})
		})
	}
}

// rootFolder returns an unpacked image for root.path, with the given symlinks in it.
func rootFolder(t testing.TB, links map[string]string) oci.SpecOpts {
	root := t.TempDir()
	made := command(nil, "sh", "-c", `mkdir $1/bin && cp "$(command -v busybox)" $1/bin && $1/bin/busybox --install $1/bin`, "", root)
	require.Zero(t, made.code, made.stderr)
	script(t, root+"/bin/script", "echo script")
	require.NoError(t, os.Chmod(write(t, root+"/bin/overwrite", "#!/proc/self/exe\n"), 0o755))
	for name, target := range links {
		require.NoError(t, os.Symlink(target, filepath.Join(root, name)))
	}
	return oci.WithRootFSPath(root)
}

func TestARootThatTheClientMountedTakesExecsAndKeepsWrites(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve(rootFolder(t, nil))
		assert.Equal(t, result{}, b.exec("echo kept >/file"))
		b.signal(syscall.SIGKILL)
		b.finish()
		assert.Equal(t, "kept\n", read(must(b.container.Spec(n.ctx)).Root.Path+"/file"))
	})
}

func TestAnImagesSymlinksAreFollowedInsideIt(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		root := rootFolder(t, map[string]string{"escape": "/proc/self/fd/7", "self": "../../proc/self/exe", "app": "/bin", "data": "/proc/sys", "loop": "loop"})
		assert.Equal(t, result{stdout: "script\n"}, n.run("", root, oci.WithProcessCwd("/app"), oci.WithProcessArgs("./script")))
		n.refusal("process.cwd", root, oci.WithProcessCwd("/escape/../.."))
		n.refusal("process.program", root, oci.WithProcessArgs("/self"))
		n.refusal("process.program", root, oci.WithProcessArgs("overwrite"))
		n.refusal("mount.proc", root, bind(t.TempDir(), "/data/kernel"))
		n.refusal("path.unresolved", root, oci.WithProcessCwd("/loop"))
		n.refusal("mount.proc", rootFolder(t, map[string]string{"proc": "/bin"}))
		n.refusal("mount.dev", rootFolder(t, map[string]string{"dev": "/bin"}))
		n.refusal("rootfs.protected", oci.WithRootFSPath(filepath.Dir(n.policy)))
	})
}
