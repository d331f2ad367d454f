package jail

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// scenarios run in a copy of the test binary, since a jail cannot be left. Each gets a directory.
var scenarios = map[string]func(dir string) error{
	"filter": func(string) error {
		if err := (Jail{Syscalls: goRuntimeSyscalls}).Enter(); err != nil {
			return err
		}
		if _, err := unix.Getcwd(make([]byte, unix.PathMax)); !errors.Is(err, unix.ENOSYS) {
			return fmt.Errorf("getcwd was not filtered: %w", err)
		}
		return nil
	},
	"shared namespaces": func(dir string) error {
		return Jail{Root: dir}.Enter()
	},
	"root and user": func(dir string) error {
		if err := MakeMountsPrivate(); err != nil {
			return err
		}
		if err := unix.Mount(dir, dir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		user := &User{IDs: IDs{UID: 100, GID: 200}, Groups: []uint32{5, 6}, Filesystem: &IDs{UID: 300, GID: 400}}
		return Jail{Root: dir, User: user, Capabilities: []int{unix.CAP_CHOWN, unix.CAP_SYS_CHROOT}}.Enter()
	},
}

var goRuntimeSyscalls = []int{
	unix.SYS_READ, unix.SYS_WRITE, unix.SYS_FUTEX, unix.SYS_NANOSLEEP, unix.SYS_SCHED_YIELD, unix.SYS_EPOLL_PWAIT,
	unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MADVISE, unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_TGKILL,
	unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK, unix.SYS_CLOCK_GETTIME, unix.SYS_EXIT_GROUP,
}

// TestMain runs a scenario if the arguments name one. It prints the result, and stays alive to be inspected.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && scenarios[os.Args[1]] != nil {
		fmt.Println(scenarios[os.Args[1]](os.Args[2]))
		_, _ = io.ReadAll(os.Stdin)
		os.Exit(0)
	}
	os.Exit(m.Run())
}

const success = "<nil>\n"

// runScenario returns the line that a scenario printed, and its directory in /proc.
func runScenario(t *testing.T, name, dir string, namespaces uintptr) (result, procDir string) {
	t.Helper()
	if err := allThreads(unix.SYS_GETPID, 0, 0); err != nil {
		t.Skip("a jail does not work in a binary with cgo")
	}
	cmd := exec.Command("/proc/self/exe", name, dir)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces}
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)

	err = cmd.Start()
	if errors.Is(err, unix.EPERM) {
		t.Skip("new namespaces need CAP_SYS_ADMIN")
	}
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = stdin.Close()
		_ = cmd.Wait()
	})

	result, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return result, fmt.Sprint("/proc/", cmd.Process.Pid)
}

func requireInEveryThread(t *testing.T, procDir string, lines ...string) {
	t.Helper()
	threads, err := filepath.Glob(procDir + "/task/*/status")
	require.NoError(t, err)
	require.Greater(t, len(threads), 1)
	for _, thread := range threads {
		status, err := os.ReadFile(thread)
		require.NoError(t, err)
		for _, line := range lines {
			require.Contains(t, string(status), line)
		}
	}
}

func TestEnterFiltersEveryThreadAndDropsAllCapabilities(t *testing.T) {
	result, procDir := runScenario(t, "filter", t.TempDir(), 0)
	require.Equal(t, success, result)
	requireInEveryThread(t, procDir, "NoNewPrivs:\t1", "Seccomp:\t2", "CapPrm:\t0000000000000000")
}

func TestEnterRefusesToChangeTheRootOfSharedNamespaces(t *testing.T) {
	result, _ := runScenario(t, "shared namespaces", t.TempDir(), 0)
	require.Contains(t, result, errSharedNamespaces.Error())
}

func TestEnterChangesTheRootAndTheUser(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(root, "marker"), nil, 0o600))
	result, procDir := runScenario(t, "root and user", root, unix.CLONE_NEWNS|unix.CLONE_NEWPID)
	require.Equal(t, success, result)

	requireInEveryThread(t, procDir,
		"Uid:\t100\t100\t100\t300", "Gid:\t200\t200\t200\t400", "Groups:\t5 6",
		"CapPrm:\t0000000000040001", "CapEff:\t0000000000040001", "NoNewPrivs:\t1")
	require.FileExists(t, procDir+"/root/marker")
	mounts, err := os.ReadFile(procDir + "/mountinfo")
	require.NoError(t, err)
	require.Regexp(t, `\A.*\n\z`, string(mounts), "the root is the only mount")
}
