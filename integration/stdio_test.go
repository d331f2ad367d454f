package integration

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDataPassesThroughAnExecIntact(t *testing.T) {
	size := int64(scaled(64, 4)) << 20
	onEachBackend(t, "", func(t *testing.T, h *host) {
		id := h.startIdle().ID()
		sent := sha256.New()
		got := h.ctr(io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent), "task", "exec", "--exec-id",
			"cat", id, "cat")
		require.Zero(t, got.code, got.stderr)
		require.Len(t, got.stdout, int(size))
		assert.Equal(t, [sha256.Size]byte(sent.Sum(nil)), sha256.Sum256([]byte(got.stdout)))

		assert.Equal(t, result{stdout: "a line\n"},
			h.ctr(strings.NewReader("a line\n"), "task", "exec", "--exec-id", "line", id, "cat"))
	})
}

func TestStdinEndsOnlyWhenTheClientSaysSo(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "cat; echo end")
		c.start(c.ioCreator(strings.NewReader("input\n"))).awaitOutput("input")
		assert.Equal(t, containerd.Running, c.status())
		require.NoError(t, c.CloseIO(h.ctx, containerd.WithStdinCloser))
		assert.Equal(t, result{stdout: "input\nend\n"}, c.finish())
	})
}

func TestTerminalsCarryInputAndResize(t *testing.T) {
	const shell = "test -t 0 && echo is a terminal; while read line; do echo got $line $(stty size); done; exit 9"
	interact := func(t *testing.T, p *process, typed io.WriteCloser) {
		p.awaitOutput("is a terminal")
		require.NoError(t, p.Resize(p.host.ctx, 132, 43))
		_, err := io.WriteString(typed, "hello\n")
		require.NoError(t, err)
		p.awaitOutput("got hello 43 132")
		require.NoError(t, typed.Close())
		require.NoError(t, p.CloseIO(p.host.ctx, containerd.WithStdinCloser))
		assert.Equal(t, 9, p.finish().code)
	}
	onEachBackend(t, "", func(t *testing.T, h *host) {
		stdin, typed := io.Pipe()
		c := h.newContainer(newID(), shell, oci.WithTTY)
		interact(t, &c.start(c.ioCreator(stdin, cio.WithTerminal)).process, typed)

		stdin, typed = io.Pipe()
		interact(t, h.startIdle().startExec(shell, stdin, func(p *specs.Process) { p.Terminal = true }), typed)
	})
}

func TestOutputGoesToALogFile(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		path := filepath.Join(t.TempDir(), "new directory", "out.log")
		h.newContainer(newID(), "echo out; echo err >&2").start(cio.LogFile(path)).finish()
		assert.ElementsMatch(t, []string{"out", "err"}, strings.Fields(readFile(path)))

		// The policy is protected wherever it is.
		link := filepath.Join(t.TempDir(), "out.log")
		require.NoError(t, os.Symlink(h.policy, link))
		policy := readFile(h.policy)
		h.requireRefused("log.uri", h.newContainer(newID(), "echo out").create(cio.LogFile(link)))
		assert.Equal(t, policy, readFile(h.policy))
	})
}

func TestOutputGoesToAnAllowedLogger(t *testing.T) {
	out := t.TempDir()
	body := `exec 5>&-; cat <&4 >"$2/$CONTAINER_ID.err" & cat <&3 >"$2/$CONTAINER_ID.out"; wait`
	allowed := writeScript(t, filepath.Join(t.TempDir(), "logger"), body)
	other := writeScript(t, filepath.Join(t.TempDir(), "nerdctl"), body)
	onEachBackend(t, fmt.Sprintf("loggers.allow = [%q]", allowed), func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "seq 20000; echo err >&2").start(cio.BinaryIO(allowed, map[string]string{"to": out}))
		c.finish()
		assert.Len(t, strings.Fields(readFile(filepath.Join(out, c.ID()+".out"))), 20000)
		assert.Equal(t, "err\n", readFile(filepath.Join(out, c.ID()+".err")))

		// A client's name does not vouch for a file that a workload could have left.
		h.requireRefused("log.uri",
			h.newContainer(newID(),
				"true").create(cio.BinaryIO(other, map[string]string{"_NERDCTL_INTERNAL_LOGGING": out})))
	})
}

func TestUnreadOutputDoesNotBlockKillOrDelete(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		id := newID()
		require.Zero(t, h.ctrRun(id, "yes", "--detach").code)
		assert.Equal(t, result{stdout: "alive\n"}, h.ctr(nil, "task", "exec", "--exec-id", "x", id, "echo", "alive"))
		require.Zero(t, h.ctr(nil, "task", "delete", "--force", id).code)
		assert.Equal(t, 137, *h.exitRecord(id).ExitCode)
		require.Zero(t, h.ctr(nil, "container", "delete", id).code)
	})
}

// lastOutput returns a script that writes size bytes to stdout, and then a line to stderr.
func lastOutput(size int) string {
	return fmt.Sprintf("head -c %d /dev/zero; echo written >&2", size)
}

// countLate plays a client that is behind. It counts stdout, but starts only a moment after the line on stderr.
func countLate(stdout, stderr io.Reader) int {
	_, _ = bufio.NewReader(stderr).ReadString('\n')
	time.Sleep(100 * time.Millisecond)
	return len(must(io.ReadAll(stdout)))
}

// containerd's client closes its FIFOs when it deletes a process, so it loses whatever it has not read by then.
func TestAClientThatIsBehindGetsTheLastOutput(t *testing.T) {
	// Each size is more than the client can hold, and leaves a rest that fits in the FIFO.
	const ctrSize, execSize = 120_000, 50_000

	onEachBackend(t, "", func(t *testing.T, h *host) {
		args := h.ctrArgs(h.ctrRunArgs(newID(), lastOutput(ctrSize), "--rm")...)
		ctr := exec.CommandContext(t.Context(), "ctr", args...)
		stdout, stderr := must(ctr.StdoutPipe()), must(ctr.StderrPipe())
		require.NoError(t, ctr.Start())
		assert.Equal(t, ctrSize, countLate(stdout, stderr), "ctr run")
		require.NoError(t, ctr.Wait())

		c := h.startIdle()
		for _, script := range []string{lastOutput(execSize), "sleep 1000 & " + lastOutput(execSize)} {
			assert.Equal(t, execSize, c.execAndCountLate(script), script)
		}
	})
}

// execAndCountLate runs an exec, and deletes it as soon as it has exited. It returns what countLate makes of its output.
func (c *container) execAndCountLate(script string) int {
	h := c.host
	stdout, stdoutWriter := io.Pipe()
	stderr, stderrWriter := io.Pipe()
	counted := make(chan int, 1)
	go func() { counted <- countLate(stdout, stderr) }()

	spec := must(c.meta.Spec(h.ctx)).Process
	spec.Args = []string{"sh", "-c", script}
	started, err := c.task.Exec(h.ctx, newID(), spec, cio.NewCreator(cio.WithStreams(nil, stdoutWriter, stderrWriter)))
	require.NoError(h, err)
	require.NoError(h, started.Start(h.ctx))
	require.Zero(h, (&process{Process: started, host: h}).wait())
	_, err = started.Delete(h.ctx)
	require.NoError(h, err)

	_ = stdoutWriter.Close()
	_ = stderrWriter.Close()
	return <-counted
}

func TestAnExecsChildDoesNotHoldUpItsDelete(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		p := c.startExec("sleep 1000 & echo parent", nil, nil)
		require.Zero(t, p.wait())
		p.awaitOutput("parent")
		request := &tasks.DeleteProcessRequest{ContainerID: c.ID(), ExecID: p.ID()}
		_, err := h.client.TaskService().DeleteProcess(h.ctx, request)
		require.NoError(t, err)
		p.IO().Wait()
	})
}

// descriptors returns what each of a process's descriptors leads to.
func descriptors(pid string) (targets []string) {
	links, _ := filepath.Glob("/proc/" + pid + "/fd/*")
	for _, link := range links {
		target, _ := os.Readlink(link)
		targets = append(targets, target)
	}
	return targets
}

func TestInheritedDescriptorsReachNoBackendOrWorkload(t *testing.T) {
	canaryDir := t.TempDir()
	directory, err := os.Open(canaryDir)
	require.NoError(t, err)
	defer directory.Close()
	file, err := os.Open(writeFile(t, filepath.Join(canaryDir, "canary"), "secret"))
	require.NoError(t, err)
	defer file.Close()

	// Wrappers note what the shim and each call of a backend are started with.
	wrappers, seen := t.TempDir(), t.TempDir()
	for name, program := range map[string]string{
		"containerd-shim-bulkhead-v1": filepath.Join(binDir, "containerd-shim-bulkhead-v1"),
		"runc":                        filepath.Join(toolsDir, "runc"),
		"runsc":                       filepath.Join(toolsDir, "runsc"),
	} {
		writeScript(t, filepath.Join(wrappers, name),
			fmt.Sprintf("echo \"$(ls -l /proc/$$/fd)\" >>%s/%s\nexec %s \"$@\"\n", seen, name, program))
	}
	d := ownDaemon(t, &daemon{
		program: "containerd",
		env:     []string{"PATH=" + wrappers + ":" + os.Getenv("PATH")},
		files:   []*os.File{file, directory, 20: file},
	})

	for backend, program := range map[string]string{"runc": "runc", "gvisor": "runsc"} {
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			h := newHost(t, d, "default").withProfile(backend, "")
			c := h.newContainer(newID(), "exec sleep 1000", bind(t.TempDir(), "/data")).start(nil)
			eventually(t, "the shell to become sleep", func() bool {
				return c.exec("cat /proc/1/comm").stdout == "sleep\n"
			})
			assert.Equal(t, "0\n1\n2\n", c.exec("ls /proc/1/fd").stdout)
			assert.Equal(t, "0\n1\n2\n", c.exec("ls /proc/$$/fd; true").stdout)

			require.Contains(t, readFile(filepath.Join(seen, "containerd-shim-bulkhead-v1")), canaryDir,
				"the shim must have been given them")
			calls := readFile(filepath.Join(seen, program))
			require.Contains(t, calls, " 2 -> ")
			assert.NotContains(t, calls, canaryDir)
			assert.NotContains(t, calls, "socket:", "the shim's own sockets")
			pids, err := c.task.Pids(h.ctx)
			require.NoError(t, err)
			for _, p := range append(pids, containerd.ProcessInfo{Pid: uint32(c.shimPid())}) {
				assert.NotContains(t, strings.Join(descriptors(fmt.Sprint(p.Pid)), " "), canaryDir)
			}
			c.signal(syscall.SIGKILL)
			assert.Equal(t, 137, c.finish().code)
		})
	}
}
