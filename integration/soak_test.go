package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// kilobytes reads a field of a file such as /proc/PID/status.
func kilobytes(file, field string) (kb int) {
	_, rest, _ := strings.Cut(readFile(file), "\n"+field+":")
	_, _ = fmt.Sscan(rest, &kb)
	return kb
}

func TestSoakLifecyclesLoseNoByteOrExitCode(t *testing.T) {
	soakTest(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		runs := 2000
		if h.usesHostKernel() {
			runs = 5000
		}
		inParallel(runs, 8, func(i int) {
			size := i * 7919 % 200_000
			got := h.run(fmt.Sprintf("head -c %d /dev/zero; echo %d >&2; exit %d", size, i, i%256))
			assert.Equal(t, []int{size, i % 256}, []int{len(got.stdout), got.code}, "run %d", i)
			assert.Equal(t, fmt.Sprintln(i), got.stderr)
		})
	})
}

func TestSoakExecsLeaveTheSandboxItsSize(t *testing.T) {
	soakTest(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "exec sleep 100000").start(nil)
		type size struct{ kb, descriptors int }
		after := func(execs int) (shim, sandbox size) {
			inParallel(execs, 4, func(i int) {
				assert.Equal(t, result{stdout: "out\n", code: i % 100}, c.exec(fmt.Sprint("echo out; exit ", i%100)))
			})
			of := func(pid int) size {
				return size{
					kilobytes(fmt.Sprintf("/proc/%d/status", pid), "RssAnon"),
					len(must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))),
				}
			}
			return of(c.shimPid()), of(int(c.Pid()))
		}
		shim, sandbox := after(1000)
		shimLater, sandboxLater := after(9000)
		t.Logf("after 1,000 and 10,000 execs: shim %+v, %+v; init %+v, %+v", shim, shimLater, sandbox, sandboxLater)
		// A leak of 1 KiB an exec would be twice the slack that a collector needs.
		assert.Less(t, shimLater.kb, shim.kb+4096)
		assert.LessOrEqual(t, shimLater.descriptors, shim.descriptors+4)
		assert.Less(t, sandboxLater.kb, sandbox.kb*3/2+4096)
		assert.LessOrEqual(t, sandboxLater.descriptors, sandbox.descriptors+16)
	})
}

func TestSoak250SandboxesRunAtOnce(t *testing.T) {
	soakTest(t)
	onEachBackend(t, "", func(t *testing.T, h *host) {
		containers := make([]*container, 250)
		inParallel(len(containers), 8, func(i int) {
			containers[i] = h.newContainer(newID(), "echo ready; exec sleep 100000").start(nil)
		})
		for i, c := range containers {
			c.awaitOutput("ready")
			require.Equal(t, fmt.Sprintln(i), c.exec(fmt.Sprint("echo ", i)).stdout)
		}
		inParallel(len(containers), 8, func(i int) { containers[i].remove() })
	})
}
