package integration

import (
	"fmt"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
)

func TestALargeFileInTmpDoesNotCountAsMemory(t *testing.T) {
	notUnderEmulation(t, "writing that much takes minutes")
	needBackend(t, "gvisor")
	for _, rootfs := range []string{"persistent", "shared", "ephemeral"} {
		t.Run(rootfs, func(t *testing.T) {
			h := newHost(t, sharedDaemon(t), "default").withProfile("gvisor", fmt.Sprintf("rootfs = %q", rootfs))
			got := h.run("dd if=/dev/zero of=/tmp/large bs=1M count=500 2>/dev/null; stat -c %s /tmp/large", withMemory(300*mib))
			assert.Equal(t, result{stdout: fmt.Sprintln(500 * mib)}, got)
		})
	}
}

func TestTmpIsPartOfTheRoot(t *testing.T) {
	slowUnderEmulation(t)
	aloneAndInAPod(t, "", func(t *testing.T, h *host, placement oci.SpecOpts) {
		// Each start shows what the one before left: a file, and then no /tmp at all.
		const script = `grep ' /tmp ' /proc/mounts
			if [ -e /tmp/kept ]; then cat /tmp/kept; rm -r /tmp
			elif [ -d /tmp ]; then stat -c %a /tmp; mkfifo /tmp/fifo; echo kept >/tmp/kept
			else echo missing; fi`
		c := h.newContainer(newID(), script, placement)
		c.start(nil).finish()
		c.start(nil).finish()
		assert.Equal(t, result{stdout: "1777\nkept\nmissing\n"}, c.start(nil).finish())

		assert.Contains(t, h.run("touch /tmp/file", placement, oci.WithRootFSReadonly()).stderr, "Read-only file system")
		dir := t.TempDir()
		assert.Equal(t, result{}, h.run("echo bound >/tmp/file", placement, oci.WithRootFSReadonly(), bind(dir, "/tmp")))
		assert.Equal(t, "bound\n", readFile(dir+"/file"))
	})
}

func TestASharedRootShowsEachSideTheOthersChangesAtOnce(t *testing.T) {
	onEachBackendIn(t, "k8s.io", "rootfs = 'shared'", func(t *testing.T, h *host) {
		if h.backend == "firecracker" {
			assert.Contains(t, h.requireCreateRefused("backend.none"), "cannot share a running container's rootfs")
			return
		}
		for _, placement := range []oci.SpecOpts{oci.Compose(), inPod(h.startPod())} {
			c := h.startIdle(placement)
			root := c.bundle() + "/rootfs"
			assert.Equal(t, "old\nold\n", c.exec("echo old | tee /edited /tmp/replaced; cat /edited; cat /added").stdout)
			assert.Equal(t, "old\n", readFile(root+"/tmp/replaced"))

			writeFile(t, root+"/edited", "longer than before\n")
			writeFile(t, root+"/added", "added\n")
			shell(t, "cd "+root+"/tmp; echo new >new; mv new replaced")
			assert.Equal(t, result{stdout: "longer than before\nadded\nnew\n"}, c.exec("cat /edited /added /tmp/replaced"))
		}
	})
}
