package files

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// The test binary acts as bulkhead-files when it is run under that name.
func TestMain(m *testing.M) {
	if os.Args[0] == protocol.FileServer.Program {
		os.Exit(Main())
	}
	os.Exit(m.Run())
}

func readSample(t *testing.T, name string) []byte {
	sample, err := os.ReadFile("../internal/protocol/testdata/" + name)
	require.NoError(t, err)
	return sample
}

// server is a running bulkhead-files with three streams and three shares, as in the samples.
type server struct {
	*testing.T
	cmd       *exec.Cmd
	streams   []*os.File
	shareDirs []string
	control   *os.File
}

func startServer(t *testing.T, args []string, config []byte) *server {
	if os.Geteuid() != 0 {
		t.Skip("only root may create a mount namespace")
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_GETPID, 0, 0, 0); errors.Is(errno, syscall.ENOTSUP) {
		t.Skip("a program that uses cgo cannot enter its jail")
	}
	s := &server{T: t, cmd: &exec.Cmd{
		Path:        "/proc/self/exe",
		Args:        append([]string{protocol.FileServer.Program}, args...),
		Stdin:       bytes.NewReader(config),
		Stderr:      os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET},
	}}

	for range 3 {
		s.streams = append(s.streams, s.passSocket())
	}
	for range 3 {
		dir := t.TempDir()
		root, err := os.OpenFile(dir, unix.O_PATH, 0)
		require.NoError(t, err)
		s.shareDirs = append(s.shareDirs, dir)
		s.cmd.ExtraFiles = append(s.cmd.ExtraFiles, root)
	}
	if config != nil {
		s.control = s.passSocket()
	}

	require.NoError(t, s.cmd.Start())
	t.Cleanup(func() { _ = s.cmd.Process.Kill() })
	for _, file := range s.cmd.ExtraFiles {
		_ = file.Close()
	}
	return s
}

// passSocket gives the server one end of a new socket pair as its next descriptor, and returns the other end.
func (s *server) passSocket() *os.File {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(s, err)
	s.cmd.ExtraFiles = append(s.cmd.ExtraFiles, os.NewFile(uintptr(fds[0]), "server"))
	ours := os.NewFile(uintptr(fds[1]), "test")
	s.Cleanup(func() { _ = ours.Close() })
	return ours
}

// mkdir sends a FUSE MKDIR request for the root of a share, and returns the errno of the reply.
func (s *server) mkdir(stream io.ReadWriter, share uint32, name string) syscall.Errno {
	const opMkdir, rootNode, fixedSize = 9, 1, 48
	request := make([]byte, fixedSize)
	request = append(request, name+"\x00"...)
	binary.NativeEndian.PutUint32(request, uint32(len(request)))
	binary.NativeEndian.PutUint32(request[4:], opMkdir)
	binary.NativeEndian.PutUint64(request[16:], rootNode)
	binary.NativeEndian.PutUint32(request[40:], 0o755)

	frame := append(make([]byte, protocol.HeaderSize), request...)
	require.NoError(s, protocol.WriteFrame(stream, share, frame, len(request)))
	_, reply, err := protocol.ReadFrame(stream, make([]byte, 4096))
	require.NoError(s, err)
	return syscall.Errno(-binary.NativeEndian.Uint32(reply[4:]))
}

// assertJailed checks the server's confinement. The server must have answered a request.
func (s *server) assertJailed() {
	proc := fmt.Sprint("/proc/", s.cmd.Process.Pid)
	status, err := os.ReadFile(proc + "/status")
	require.NoError(s, err)
	assert.Regexp(s, `CapEff:\t000000008000001b\n(?s:.*)NoNewPrivs:\t1`, string(status))

	entries, err := os.ReadDir(proc + "/root")
	require.NoError(s, err)
	require.Len(s, entries, 1)
	entries, err = os.ReadDir(proc + "/root/fd")
	require.NoError(s, err)
	require.NotEmpty(s, entries)
	for _, entry := range entries {
		assert.Regexp(s, `^\d+$`, entry.Name(), "the root holds only descriptors")
	}
}

func TestAShimOfTheFirstReleaseConfiguresTheServerWithFlags(t *testing.T) {
	args := strings.Fields(string(readSample(t, "first-release/files.args")))
	assert.Equal(t, &protocol.FileServerConfig{Streams: 3, Shares: 3}, configFromFlags(args))

	s := startServer(t, args, nil)
	for i, stream := range s.streams {
		name := fmt.Sprint("dir", i)
		require.Zero(t, s.mkdir(stream, 2, name))
		assert.DirExists(t, s.shareDirs[2]+"/"+name)
	}
	s.assertJailed()

	require.NoError(t, s.streams[0].Close())
	assert.NoError(t, s.cmd.Wait())
}

func TestThisShimConfiguresTheServerOnStdinAndControlsIt(t *testing.T) {
	s := startServer(t, nil, readSample(t, "current/files.json"))
	require.Zero(t, s.mkdir(s.streams[0], 1, "written back"))
	require.Zero(t, s.mkdir(s.streams[1], 2, "in a bind mount"))
	s.assertJailed()

	_, err := s.control.Write([]byte{protocol.ControlRevokeBinds})
	require.NoError(t, err)
	var progress uint64
	require.NoError(t, binary.Read(s.control, binary.LittleEndian, &progress))
	assert.EqualValues(t, 1, progress)
	assert.Equal(t, syscall.EIO, s.mkdir(s.streams[2], 2, "revoked"))

	require.NoError(t, s.control.Close())
	assert.NoError(t, s.cmd.Wait())
}
