package runner

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// runnerArg makes the test binary act as bulkhead-wasm.
const runnerArg = "be-the-runner"

// emptyCommand is a module whose _start is one nop.
const emptyCommand = "\x00asm\x01\x00\x00\x00" + // header
	"\x01\x04\x01\x60\x00\x00" + // type section
	"\x03\x02\x01\x00" + // function section
	"\x07\x0a\x01\x06_start\x00\x00" + // export section
	"\x0a\x05\x01\x03\x00\x01\x0b" // code section

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == runnerArg {
		os.Exit(Main())
	}
	os.Exit(m.Run())
}

// testShim drives a runner with raw bytes and not with package helper, as a shim of another release would.
type testShim struct {
	*testing.T
	dir     string
	runner  *exec.Cmd
	socket  *os.File
	reports *bufio.Reader
}

func startRunner(t *testing.T) *testShim {
	t.Helper()
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_GETPID, 0, 0, 0); errno != 0 {
		t.Skip("the jail does not work in a binary with cgo")
	}
	dir := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "bundle", "rootfs"), 0o755))
	require.NoError(t, os.Mkdir(filepath.Join(dir, "in"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "in", "secret"), []byte("masked"), 0o644))

	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	socket := os.NewFile(uintptr(fds[0]), "runner")
	t.Cleanup(func() { _ = socket.Close() })
	runnerEnd := os.NewFile(uintptr(fds[1]), "shim")
	defer runnerEnd.Close()

	runner := exec.CommandContext(t.Context(), "/proc/self/exe", runnerArg)
	runner.Stderr = os.Stderr
	runner.ExtraFiles = []*os.File{runnerEnd}
	runner.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET}
	err = runner.Start()
	if errors.Is(err, unix.EPERM) {
		t.Skip("new namespaces need CAP_SYS_ADMIN")
	}
	require.NoError(t, err)
	return &testShim{T: t, dir: dir, runner: runner, socket: socket, reports: bufio.NewReader(socket)}
}

func (s *testShim) sample(release, name string) string {
	data, err := os.ReadFile(filepath.Join("..", "testdata", release, name))
	require.NoError(s, err)
	return string(data)
}

func (s *testShim) addModule() {
	require.NoError(s, os.WriteFile(filepath.Join(s.dir, "bundle", "rootfs", "tool.wasm"), []byte(emptyCommand), 0o644))
}

// send sends a message, with the samples' host paths replaced by paths in the test's directory.
func (s *testShim) send(message string) {
	paths := strings.NewReplacer(
		"/run/containerd/io.containerd.runtime.v2.task/default/tool", filepath.Join(s.dir, "bundle"),
		"/srv/in", filepath.Join(s.dir, "in"),
		"/var/cache/bulkhead/wasm", filepath.Join(s.dir, "cache"),
	)
	_, err := io.WriteString(s.socket, paths.Replace(message))
	require.NoError(s, err)
}

func (s *testShim) receive() string {
	line, err := s.reports.ReadString('\n')
	require.NoError(s, err)
	return line
}

func (s *testShim) wait() int {
	_ = s.runner.Wait()
	return s.runner.ProcessState.ExitCode()
}

func TestRunsForAShimOfEveryRelease(t *testing.T) {
	for _, release := range []string{"first-release", "current"} {
		t.Run(release, func(t *testing.T) {
			shim := startRunner(t)
			shim.addModule()
			shim.send(shim.sample(release, "config.json"))
			loaded := shim.receive()
			ready := shim.receive()
			require.Equal(t, shim.sample(release, "reports.jsonl"), loaded+ready)

			shim.send("\x01")
			require.Zero(t, shim.wait())
		})
	}
}

func TestReportsAMissingModule(t *testing.T) {
	shim := startRunner(t)
	shim.send(shim.sample("first-release", "config.json"))
	require.Equal(t, shim.sample("current", "failure.json"), shim.receive())
	require.Equal(t, 1, shim.wait())
}

func TestRefusesALaterConfig(t *testing.T) {
	shim := startRunner(t)
	shim.send(`{"Version":2}` + "\n")
	require.Contains(t, shim.receive(), "bulkhead-wasm accepts configs up to version 1, but the shim sent version 2")
	require.Equal(t, 1, shim.wait())
}

func TestExitsIfTheShimDiesBeforeStart(t *testing.T) {
	shim := startRunner(t)
	shim.addModule()
	shim.send(shim.sample("current", "config.json"))
	shim.receive()
	shim.receive()

	require.NoError(t, shim.socket.Close())
	require.Equal(t, 1, shim.wait())
}

func TestRefusesToRunInSharedNamespaces(t *testing.T) {
	cmd := exec.Command("/proc/self/exe", runnerArg)
	output, _ := cmd.CombinedOutput()
	require.Equal(t, "bulkhead-wasm: the shim runs this program\n", string(output))
	require.Equal(t, 2, cmd.ProcessState.ExitCode())
}
