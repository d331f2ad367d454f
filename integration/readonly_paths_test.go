package integration

import (
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
)

// printWritable returns a script that prints those of the directories in which it can create a file.
func printWritable(dirs string) string {
	return "for dir in " + dirs + "; do touch $dir/new 2>/dev/null && echo $dir; done; true"
}

func TestReadOnlyPathsAreApplied(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		work, whole, inner := t.TempDir(), t.TempDir(), t.TempDir()
		writeFile(t, work+"/locked/file", "locked\n")
		writeFile(t, inner+"/file", "inner\n")
		// In the image, /var/run is a symlink to /run.
		paths := []string{"/tmp", "/etc", "/var/run", "/work/locked", "/whole", "/dev/shm", "/missing"}

		got := h.run("cat /work/locked/file /etc/inner/file; grep -c ^root /etc/passwd; "+
			printWritable("/tmp /etc /run /work/locked /whole /dev/shm /root /work /etc/inner"),
			bind(work, "/work"), bind(whole, "/whole", "rw"), bind(inner, "/etc/inner"), oci.WithReadonlyPaths(paths))
		assert.Equal(t, result{stdout: "locked\ninner\n1\n/root\n/work\n/etc/inner\n"}, got)
	})
}

func TestAPodsReadOnlyMountCoversItsSubmountsOnlyIfItIsRecursive(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "", func(t *testing.T, h *host) {
		if h.backend == "firecracker" {
			t.Skip("in a VM, a read-only mount always covers its submounts")
		}
		source := t.TempDir()
		mountForTest(t, "tmpfs", source+"/writable", "tmpfs", 0, "")
		mountForTest(t, "tmpfs", source+"/locked", "tmpfs", syscall.MS_RDONLY, "")

		got := h.run(printWritable("/plain /plain/writable /plain/locked /recursive /recursive/writable"),
			inPod(h.startPod()), bind(source, "/plain", "ro"), bind(source, "/recursive", "rro"))
		assert.Equal(t, result{stdout: "/plain/writable\n"}, got)
		assert.Equal(t, []string{"new"}, dirNames(t, source+"/writable"))
	})
}
