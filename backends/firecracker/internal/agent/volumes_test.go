package agent

import (
	"os"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/fileserver"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// servedVolume mounts a new directory as a volume, and returns its key and the directory.
func (h *host) servedVolume() (protocol.Key, string) {
	dir := h.TempDir()
	fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	require.NoError(h, err)
	server, err := fileserver.New([]fileserver.Share{{Root: fd, NoSetID: true}}, "/proc/self/fd/", 500)
	require.NoError(h, err)
	streamKey, stream := h.stream()
	go func() { _ = server.Serve(stream) }()

	key := h.key()
	mustCall(h, protocol.MountVolume, protocol.VolumeRequest{Key: key, Files: []protocol.Key{streamKey}})
	return key, dir
}

// onVolume returns a request to run a script in a container that has source at /volume.
func (h *host) onVolume(script string, source protocol.VolumeMount, options ...string) protocol.RunRequest {
	c, _, _ := h.container(shell("exec 2>&1; "+script, 0))
	c.Volumes = map[int]protocol.VolumeMount{len(c.Spec.Mounts): source}
	c.Spec.Mounts = append(c.Spec.Mounts, specs.Mount{Destination: "/volume", Type: "bind", Options: append(options, "rbind")})
	return c
}

// runToEnd runs a container, removes it, and returns its output.
func (h *host) runToEnd(c protocol.RunRequest) string {
	var output func() string
	c.Stdio, output = h.stdio("")
	mustCall(h, protocol.Run, c)
	mustCall(h, protocol.Wait, c.Key)
	mustCall(h, protocol.Finish, c.Key)
	return output()
}

func TestAFIFOInAVolumeConnectsContainersThatMountDifferentPartsOfIt(t *testing.T) {
	h := startAgent(t)
	key, dir := h.servedVolume()
	require.NoError(t, os.Mkdir(dir+"/part", 0o755))
	require.NoError(t, unix.Mkfifo(dir+"/part/fifo", 0o644))

	writer := h.onVolume("echo through >/volume/part/fifo", protocol.VolumeMount{Volume: key})
	mustCall(h, protocol.Run, writer)
	part := protocol.VolumeMount{Volume: key, SubPath: "part"}
	reader := h.onVolume("timeout 60 cat /volume/fifo; touch /volume/new", part, "ro")
	assert.Equal(t, "through\ntouch: /volume/new: Read-only file system\n", h.runToEnd(reader))
	mustCall(h, protocol.Finish, writer.Key)

	mustCall(h, protocol.UnmountVolume, key)
	assert.FileExists(t, dir+"/part/fifo")
	_, err := protocol.Run.Call(t.Context(), h.client, h.onVolume("true", part))
	assert.ErrorContains(t, err, "the volume is not mounted")
}

func TestATmpfsVolumeHasItsSizeAndOwnerAndOutlivesItsContainers(t *testing.T) {
	h := startAgent(t)
	key := h.key()
	tmpfs := &protocol.Tmpfs{Size: 1 << 20, GID: 2000, Mode: 0o3777}
	mustCall(h, protocol.MountVolume, protocol.VolumeRequest{Key: key, Tmpfs: tmpfs})
	run := func(subPath, script string) string {
		return h.runToEnd(h.onVolume(script, protocol.VolumeMount{Volume: key, SubPath: subPath}))
	}

	assert.Equal(t, "3777 2000\n", run("a/b", "echo kept >/volume/file; stat -c '%a %g' /volume"))
	assert.Contains(t, run("", "ln -s a/b/file /volume/in; ln -s .. /volume/out; dd if=/dev/zero of=/volume/large bs=1M count=2"),
		"No space left on device")
	assert.Equal(t, "kept\n", run("in", "cat /volume"))

	for _, subPath := range []string{"out", "out/new"} {
		c := h.onVolume("true", protocol.VolumeMount{Volume: key, SubPath: subPath})
		_, err := protocol.Run.Call(t.Context(), h.client, c)
		assert.ErrorContains(t, err, "open the subPath "+subPath)
	}
}
