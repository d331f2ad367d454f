package integration

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDataPassesThroughAnExecIntact(t *testing.T) {
	size := int64(count(64, 4)) << 20
	onEachBackend(t, "", func(t *testing.T, n *node) {
		id := n.serve().ID()
		sent := sha256.New()
		got := n.ctr(io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent), "task", "exec", "--exec-id", "cat", id, "cat")
		require.Zero(t, got.code, got.stderr)
		require.Len(t, got.stdout, int(size))
		assert.Equal(t, [sha256.Size]byte(sent.Sum(nil)), sha256.Sum256([]byte(got.stdout)))

		assert.Equal(t, result{stdout: "a line\n"}, n.ctr(strings.NewReader("a line\n"), "task", "exec", "--exec-id", "line", id, "cat"))
	})
}

func TestStdinEndsOnlyWhenTheClientSaysSo(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.define(newID(), "cat; echo end")
		b.start(b.streams(strings.NewReader("input\n"))).await("input")
		assert.Equal(t, containerd.Running, b.status())
		require.NoError(t, b.CloseIO(n.ctx, containerd.WithStdinCloser))
		assert.Equal(t, result{stdout: "input\nend\n"}, b.finish())
	})
}

func TestTerminalsCarryInputAndResize(t *testing.T) {
	const shell = "test -t 0 && echo is a terminal; while read line; do echo got $line $(stty size); done; exit 9"
	converse := func(t *testing.T, p *proc, typed io.WriteCloser) {
		p.await("is a terminal")
		require.NoError(t, p.Resize(p.n.ctx, 132, 43))
		_, err := io.WriteString(typed, "hello\n")
		require.NoError(t, err)
		p.await("got hello 43 132")
		require.NoError(t, typed.Close())
		require.NoError(t, p.CloseIO(p.n.ctx, containerd.WithStdinCloser))
		assert.Equal(t, 9, p.finish().code)
	}
	onEachBackend(t, "", func(t *testing.T, n *node) {
		stdin, typed := io.Pipe()
		b := n.define(newID(), shell, oci.WithTTY)
		converse(t, &b.start(b.streams(stdin, cio.WithTerminal)).proc, typed)

		stdin, typed = io.Pipe()
		converse(t, n.serve().startExec(shell, stdin, func(p *specs.Process) { p.Terminal = true }), typed)
	})
}

func TestOutputGoesToALogFile(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		path := filepath.Join(t.TempDir(), "new folder", "out.log")
		n.define(newID(), "echo out; echo err >&2").start(cio.LogFile(path)).finish()
		assert.ElementsMatch(t, []string{"out", "err"}, strings.Fields(read(path)))

		// The policy is protected wherever it is.
		link := filepath.Join(t.TempDir(), "out.log")
		require.NoError(t, os.Symlink(n.policy, link))
		policy := read(n.policy)
		n.requireRefused("log.uri", n.define(newID(), "echo out").create(cio.LogFile(link)))
		assert.Equal(t, policy, read(n.policy))
	})
}

func TestOutputGoesToAnAllowedLogger(t *testing.T) {
	out := t.TempDir()
	body := `exec 5>&-; cat <&4 >"$2/$CONTAINER_ID.err" & cat <&3 >"$2/$CONTAINER_ID.out"; wait`
	allowed, other := script(t, filepath.Join(t.TempDir(), "logger"), body), script(t, filepath.Join(t.TempDir(), "nerdctl"), body)
	onEachBackend(t, fmt.Sprintf("loggers.allow = [%q]", allowed), func(t *testing.T, n *node) {
		b := n.define(newID(), "seq 20000; echo err >&2").start(cio.BinaryIO(allowed, map[string]string{"to": out}))
		b.finish()
		assert.Len(t, strings.Fields(read(filepath.Join(out, b.ID()+".out"))), 20000)
		assert.Equal(t, "err\n", read(filepath.Join(out, b.ID()+".err")))

		// A client's name does not vouch for a file that a workload could have left.
		n.requireRefused("log.uri", n.define(newID(), "true").create(cio.BinaryIO(other, map[string]string{"_NERDCTL_INTERNAL_LOGGING": out})))
	})
}

func TestUnreadOutputDoesNotBlockKillOrDelete(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		id := newID()
		require.Zero(t, n.ctrRun(id, "yes", "--detach").code)
		assert.Equal(t, result{stdout: "alive\n"}, n.ctr(nil, "task", "exec", "--exec-id", "x", id, "echo", "alive"))
		require.Zero(t, n.ctr(nil, "task", "delete", "--force", id).code)
		assert.Equal(t, 137, *n.exitRecord(id).ExitCode)
		require.Zero(t, n.ctr(nil, "container", "delete", id).code)
	})
}

func TestAnExecsChildDoesNotHoldUpItsDelete(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		p := b.startExec("sleep 1000 & echo parent", nil, nil)
		require.Zero(t, p.wait())
		p.await("parent")
		_, err := n.client.TaskService().DeleteProcess(n.ctx, &tasks.DeleteProcessRequest{ContainerID: b.ID(), ExecID: p.ID()})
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
	folder, err := os.Open(canaryDir)
	require.NoError(t, err)
	defer folder.Close()
	file, err := os.Open(write(t, filepath.Join(canaryDir, "canary"), "secret"))
	require.NoError(t, err)
	defer file.Close()

	// Wrappers note what the shim and each call of a backend are started with.
	wrappers, seen := t.TempDir(), t.TempDir()
	for name, program := range map[string]string{
		"containerd-shim-bulkhead-v1": filepath.Join(binDir, "containerd-shim-bulkhead-v1"),
		"runc":                        filepath.Join(toolsDir, "runc"),
		"runsc":                       filepath.Join(toolsDir, "runsc"),
	} {
		script(t, filepath.Join(wrappers, name), fmt.Sprintf("echo \"$(ls -l /proc/$$/fd)\" >>%s/%s\nexec %s \"$@\"\n", seen, name, program))
	}
	d := ownDaemon(t, &daemon{program: "containerd", env: []string{"PATH=" + wrappers + ":" + os.Getenv("PATH")}, files: []*os.File{file, folder, 20: file}})

	for backend, program := range map[string]string{"runc": "runc", "gvisor": "runsc"} {
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			n := newNode(t, d, "default").withProfile(backend, "")
			b := n.define(newID(), "exec sleep 1000", bind(t.TempDir(), "/data")).start(nil)
			eventually(t, "the shell to become sleep", func() bool { return b.exec("cat /proc/1/comm").stdout == "sleep\n" })
			assert.Equal(t, "0\n1\n2\n", b.exec("ls /proc/1/fd").stdout)
			assert.Equal(t, "0\n1\n2\n", b.exec("ls /proc/$$/fd; true").stdout)

			require.Contains(t, read(filepath.Join(seen, "containerd-shim-bulkhead-v1")), canaryDir, "the shim must have been given them")
			calls := read(filepath.Join(seen, program))
			require.Contains(t, calls, " 2 -> ")
			assert.NotContains(t, calls, canaryDir)
			assert.NotContains(t, calls, "socket:", "the shim's own sockets")
			pids, err := b.task.Pids(n.ctx)
			require.NoError(t, err)
			for _, p := range append(pids, containerd.ProcessInfo{Pid: uint32(b.shimPid())}) {
				assert.NotContains(t, strings.Join(descriptors(fmt.Sprint(p.Pid)), " "), canaryDir)
			}
			b.signal(syscall.SIGKILL)
			assert.Equal(t, 137, b.finish().code)
		})
	}
}
