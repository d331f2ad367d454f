package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/fileserver"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

func init() {
	if len(os.Args) > 1 && os.Args[1] == "init" {
		libcontainer.Init()
	}
}

// The test binary is also the agent, as PID 1 of its own namespaces in place of a VM.
func TestMain(m *testing.M) {
	if len(os.Args) != 4 || os.Args[1] != "agent" {
		os.Exit(m.Run())
	}
	calls, _ := net.FileListener(os.NewFile(3, "calls"))
	streams, _ := net.FileListener(os.NewFile(4, "streams"))
	dir := os.Args[2]
	err := errors.Join(unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""), unix.Mount("proc", "/proc", "proc", 0, ""), unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	if err == nil {
		err = (&Agent{Dir: dir, Cgroup: os.Args[3]}).Serve(context.Background(), calls, streams)
	}
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

// host plays the shim.
type host struct {
	*testing.T
	client  *ttrpc.Client
	streams string
	lastKey wire.Key
	// files is the file server of the latest container.
	files *fileserver.Server
}

// snapshotQuota is how much a container may write back.
const snapshotQuota = 4 << 20

func startAgent(t *testing.T) *host {
	if _, err := os.Stat("/dev/fuse"); os.Geteuid() != 0 || err != nil {
		t.Skip("the agent needs root and /dev/fuse")
	}
	dir, err := os.MkdirTemp("", "agent")
	require.NoError(t, err)
	cgroup := "bulkhead-" + filepath.Base(dir)
	cmd := exec.Command("/proc/self/exe", "agent", t.TempDir(), cgroup)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET}
	for _, name := range []string{"calls", "streams"} {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, name)})
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		file, err := listener.File()
		require.NoError(t, err)
		cmd.ExtraFiles = append(cmd.ExtraFiles, file)
	}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_, _, _ = cmd.Process.Kill(), cmd.Wait(), os.RemoveAll(dir)
		v1, _ := filepath.Glob("/sys/fs/cgroup/*/" + cgroup)
		for _, path := range append(v1, "/sys/fs/cgroup/"+cgroup) {
			_ = cgroups.RemovePath(path)
		}
	})
	conn, err := net.Dial("unix", filepath.Join(dir, "calls"))
	require.NoError(t, err)
	return &host{T: t, client: ttrpc.NewClient(conn), streams: filepath.Join(dir, "streams")}
}

func (h *host) key() wire.Key {
	h.lastKey++
	return h.lastKey
}

func (h *host) stream() (wire.Key, net.Conn) {
	conn, err := net.Dial("unix", h.streams)
	require.NoError(h, err)
	h.Cleanup(func() { _ = conn.Close() })
	key := h.key()
	require.NoError(h, wire.WriteKey(conn, key))
	return key, conn
}

func must[Request, Response any](h *host, method wire.Method[Request, Response], request Request) Response {
	h.Helper()
	response, err := method.Call(h.Context(), h.client, request)
	require.NoError(h, err)
	return response
}

// stdio gives a process some input, and returns a way to wait for all of its output.
func (h *host) stdio(input string) (keys wire.Stdio, output func() string) {
	var in, out net.Conn
	keys.In, in = h.stream()
	keys.Out, out = h.stream()
	_, _ = wire.Send(in, strings.NewReader(input)), wire.Mark(in, wire.End)
	return keys, func() string {
		var text bytes.Buffer
		wire.Receive(&text, out, func() {})
		return text.String()
	}
}

func shell(script string, uid uint32) *specs.Process {
	return &specs.Process{Args: []string{"/bin/sh", "-c", script}, Env: []string{"PATH=/bin"}, Cwd: "/", User: specs.User{UID: uid, GID: uid}, Capabilities: &specs.LinuxCapabilities{}}
}

// container returns one whose image and /work are the two folders, served by a real file server.
func (h *host) container(process *specs.Process) (c wire.Container, image, work string) {
	image, work = h.TempDir(), h.TempDir()
	made, err := exec.Command("sh", "-ec", `chmod 755 $1; chmod 1777 $2; mkdir $1/bin; cp "$(command -v busybox)" $1/bin; $1/bin/busybox --install $1/bin`, "", image, work).CombinedOutput()
	require.NoError(h, err, "the image needs busybox-static: %s", made)
	var shares []fileserver.Share
	for i, dir := range []string{image, image, work} {
		fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
		require.NoError(h, err)
		shares = append(shares, fileserver.Share{Root: fd, Static: i == 0})
	}
	shares[1].Quota = snapshotQuota
	server, err := fileserver.New(shares, "/proc/self/fd/", 500)
	require.NoError(h, err)
	h.files = server
	key, stream := h.stream()
	go func() { _ = server.Serve(stream) }()
	return wire.Container{
		Key: h.key(), Files: []wire.Key{key}, Snapshot: &wire.Share{Index: 1}, Binds: map[int]wire.Share{2: {Index: 2}},
		Spec: &specs.Spec{
			Root: &specs.Root{}, Process: process,
			Mounts: []specs.Mount{{Destination: "/proc", Type: "proc"}, {Destination: "/dev", Type: "tmpfs"}, {Destination: "/work", Type: "bind", Options: []string{"rbind"}}},
			Linux:  &specs.Linux{Namespaces: []specs.LinuxNamespace{{Type: specs.MountNamespace}, {Type: specs.PIDNamespace}}},
		},
	}, image, work
}

func TestAContainerRunsOnServedFilesAndItsLayerIsWrittenBack(t *testing.T) {
	h := startAgent(t)
	c, image, work := h.container(shell("tr a-z A-Z; echo bound >/work/file; echo layered >/new; rm /bin/yes; exit 7", 0))
	var output func() string
	c.Stdio, output = h.stdio("input\n")
	must(h, wire.Run, c)
	assert.Equal(t, wire.Exit{Status: 7}, must(h, wire.Wait, c.Key))
	assert.Equal(t, "INPUT\n", output())
	assert.FileExists(t, work+"/file")
	assert.NoFileExists(t, image+"/new")

	must(h, wire.Finish, c.Key)
	assert.FileExists(t, image+"/new")
	assert.NoFileExists(t, image+"/bin/yes")
	_, err := wire.Signal.Call(t.Context(), h.client, wire.Signalling{Process: c.Key, Signal: 9})
	assert.ErrorIs(t, err, os.ErrProcessDone)
}

func TestALayerThatFitsItsQuotaIsWrittenBackWholeAfterItsBindsAreRevoked(t *testing.T) {
	h := startAgent(t)
	// On ext4 these take 3 MiB and 200 blocks, which is 95% of the quota.
	c, image, _ := h.container(shell("ls /work; head -c 3145728 /dev/zero >/large; for i in $(seq 200); do echo $i >/$i; done", 0))
	must(h, wire.Run, c)
	require.Zero(t, must(h, wire.Wait, c.Key).Status)
	control := struct {
		io.Reader
		io.Writer
	}{bytes.NewReader([]byte{wire.ControlRevokeBinds}), io.Discard}
	require.ErrorIs(t, h.files.ServeControl(control), io.EOF)

	must(h, wire.Finish, c.Key)
	info, err := os.Stat(image + "/large")
	require.NoError(t, err)
	assert.EqualValues(t, 3<<20, info.Size())
	assert.FileExists(t, image+"/200")
}

func TestALayerPastItsQuotaIsAnError(t *testing.T) {
	h := startAgent(t)
	c, image, _ := h.container(shell("head -c 5242880 /dev/zero >/large", 0))
	must(h, wire.Run, c)
	require.Zero(t, must(h, wire.Wait, c.Key).Status)
	_, err := wire.Finish.Call(t.Context(), h.client, c.Key)
	require.ErrorContains(t, err, "no space left on device")
	info, err := os.Stat(image + "/large")
	require.NoError(t, err)
	assert.LessOrEqual(t, info.Size(), int64(snapshotQuota))
}

func TestExecsHaveTheirOwnUserAndTheGuestChecksPermissions(t *testing.T) {
	h := startAgent(t)
	c, _, work := h.container(shell("exec sleep 1000", 0))
	require.NoError(t, os.WriteFile(work+"/private", []byte("root's"), 0o600))
	must(h, wire.Run, c)

	exec := wire.Process{Key: h.key(), Container: c.Key, Spec: shell("cat /work/private 2>&1; touch /work/mine", 1000)}
	var output func() string
	exec.Stdio, output = h.stdio("")
	must(h, wire.Exec, exec)
	assert.Zero(t, must(h, wire.Wait, exec.Key).Status)
	assert.Contains(t, output(), "Permission denied")
	var st unix.Stat_t
	require.NoError(t, unix.Stat(work+"/mine", &st))
	assert.EqualValues(t, 1000, st.Uid)

	_, err := wire.Exec.Call(t.Context(), h.client, wire.Process{Key: h.key(), Container: c.Key, Spec: &specs.Process{Args: []string{"/missing"}, Cwd: "/"}})
	require.ErrorContains(t, err, "/missing")

	assert.Positive(t, must(h, wire.Stats, c.Key).Pids)
	must(h, wire.Signal, wire.Signalling{Process: c.Key, Signal: 9})
	assert.EqualValues(t, 137, must(h, wire.Wait, c.Key).Status)
	must(h, wire.Finish, c.Key)
}
