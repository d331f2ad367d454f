package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEgressProxyIsJailedAndChargedToItsSandbox(t *testing.T) {
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	profile := allowing("site.test") + "limits = { memory = '512MiB', cpus = 1 }"
	t.Run("a container", func(t *testing.T) {
		onEachBackend(t, profile, func(t *testing.T, h *host) {
			c := inet.startSandbox(h)
			c.succeeds("busybox wget -qO- http://site.test/")
			assertProxyIsJailed(t, c)
			assertProxyIsCharged(t, c, h.backend == "runc" && cgroupV2())
		})
	})
	t.Run("a pod", func(t *testing.T) {
		onEachBackendIn(t, "k8s.io", profile, func(t *testing.T, h *host) {
			ns, _ := inet.newConnectedNetns(t)
			assertProxyIsCharged(t, h.startPod(ns.spec()), h.backend == "runc")
		})
	})
}

func assertProxyIsJailed(t *testing.T, c *container) {
	proxy := fmt.Sprint("/proc/", c.proxyPid())
	gateway := fmt.Sprint("/proc/", c.gatewayPid())

	// Credentials and seccomp filters belong to threads.
	for _, file := range glob(proxy + "/task/*/status") {
		status := readFile(file)
		assert.Regexp(t, `\nUid:(\t[1-9]\d*){4}\nGid:(\t[1-9]\d*){4}\n`, status)
		assert.Regexp(t, `\nGroups:\s*\n`, status)
		for _, set := range []string{"CapInh", "CapPrm", "CapEff", "CapAmb"} {
			assert.Contains(t, status, "\n"+set+":\t0000000000000000\n")
		}
		assert.Contains(t, status, "\nNoNewPrivs:\t1\n")
		assert.Contains(t, status, "\nSeccomp:\t2\n")
	}

	assert.Empty(t, dirNames(t, proxy+"/root"))
	assert.Empty(t, dirNames(t, proxy+"/cwd"))
	namespace := func(process, kind string) string { return must(os.Readlink(process + "/ns/" + kind)) }
	for _, kind := range []string{"pid", "mnt", "ipc", "uts"} {
		assert.NotContains(t, []string{namespace("/proc/self", kind), namespace(gateway, kind)}, namespace(proxy, kind))
	}
	assert.Equal(t, namespace(gateway, "net"), namespace(proxy, "net"))
	assert.NotEqual(t, namespace("/proc/thread-self", "net"), namespace(proxy, "net"))

	for _, descriptor := range glob(proxy + "/fd/*") {
		if target, err := os.Readlink(descriptor); err == nil { // A connection may have been closed since.
			assert.Regexp(t, `^(socket:|pipe:|anon_inode:\[event|/dev/null$)`, target, descriptor)
		}
	}
}

// assertProxyIsCharged checks that the proxy is in or below the sandbox's cgroups, or else beside them with their limits.
func assertProxyIsCharged(t *testing.T, c *container, beside bool) {
	limitFiles := map[string]string{"memory": "memory.limit_in_bytes", "cpu": "cpu.cfs_quota_us"}
	if cgroupV2() {
		limitFiles = map[string]string{"memory": "memory.max", "cpu": "cpu.max"}
	}
	for controller, file := range limitFiles {
		hierarchy, proxy := cgroupOfProcess(t, c.proxyPid(), controller)
		sandbox := cgroupRoot + "/" + c.ID()
		limit := func(cgroup string) int {
			value, _, _ := strings.Cut(strings.TrimSpace(readFile(filepath.Join(hierarchy, cgroup, file))), " ")
			number, err := strconv.Atoi(value)
			require.NoError(t, err, "%s of %s", file, cgroup)
			return number
		}
		require.Positive(t, limit(sandbox))

		if !beside {
			assert.True(t, strings.HasPrefix(proxy+"/", sandbox+"/"), "%s is outside %s", proxy, sandbox)
			continue
		}
		assert.Equal(t, filepath.Dir(sandbox), filepath.Dir(proxy))
		assert.Contains(t, filepath.Base(proxy), proxyName)
		if controller == "cpu" {
			assert.Equal(t, limit(sandbox), limit(proxy))
		} else {
			assert.LessOrEqual(t, limit(proxy), limit(sandbox))
		}
	}
}

// cgroupOfProcess returns where a controller's hierarchy is mounted, and the path of a process's cgroup in it.
func cgroupOfProcess(t *testing.T, pid int, controller string) (hierarchy, path string) {
	if cgroupV2() {
		controller = "" // The one hierarchy's line names none.
	}
	for line := range strings.Lines(readFile(fmt.Sprintf("/proc/%d/cgroup", pid))) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if slices.Contains(strings.Split(fields[1], ","), controller) {
			return filepath.Join("/sys/fs/cgroup", controller), fields[2]
		}
	}
	require.FailNow(t, "no cgroup", "process %d is in no %s cgroup", pid, controller)
	return "", ""
}

func TestEgressCostsTheHostNoMoreThanTheSandboxsLimits(t *testing.T) {
	notUnderEmulation(t, "nothing finishes there on a tenth of a core")
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const memoryLimit, connections = 64 * mib, 100
	profile := allowing("site.test", "echo.test", "*.wild.test:443") + "limits = { memory = '64MiB', cpus = 0.1 }"
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		if h.backend == "firecracker" {
			t.Skip("a guest needs more than these limits to boot")
		}
		inet.serveSilently(t)
		c := inet.startSandbox(h)
		assertProxyIsCharged(t, c, h.backend == "runc" && cgroupV2())

		// Connections stall in both directions, until the queues between the two ends have stopped growing.
		staller := c.startExec(fmt.Sprint("exec /test/probe load stalled-connections ", connections), nil, nil)
		staller.awaitOutput("ready")
		peak, grew := 0, time.Now()
		eventually(t, "the queues to fill", func() bool {
			if queued := queuedBytes(c.gatewayPid()); queued > peak {
				peak, grew = queued, time.Now()
			}
			return time.Since(grew) > time.Second
		})
		t.Logf("%d stalled connections queue %d KiB", connections, peak/1024)
		assert.Positive(t, peak)
		assert.LessOrEqual(t, peak, max(memoryLimit/2, 16*mib)+connections*64*1024)
		c.succeeds("busybox wget -qO- http://site.test/")
		staller.signal(syscall.SIGKILL)
		assert.Equal(t, result{stdout: "ready\n", code: 137}, staller.finish())

		// A flood of DNS queries is paid for by the proxy, within the limit, and not by the processes that are root.
		flood := c.startExec("exec /test/probe load queries 3", nil, nil)
		flood.awaitOutput("ready")
		began := time.Now()
		rootBefore := cpuTime(t, c.gatewayPid()) + cpuTime(t, c.shimPid())
		proxyBefore := cpuTime(t, c.proxyPid())
		require.Zero(t, flood.wait())
		root := cpuTime(t, c.gatewayPid()) + cpuTime(t, c.shimPid()) - rootBefore
		proxy := cpuTime(t, c.proxyPid()) - proxyBefore
		elapsed := time.Since(began)
		t.Logf("in %s of queries, the proxy ran for %s, and the gateway and the shim for %s", elapsed, proxy, root)
		assert.Less(t, root, elapsed/20)
		assert.Less(t, proxy, elapsed/5)
		flood.finish()

		assert.Equal(t, "served\n", c.succeeds("busybox wget -qO- http://site.test/"))
	})
}

// queuedBytes sums the send and receive queues of the TCP sockets in a process's network namespace.
func queuedBytes(pid int) (total int) {
	for _, table := range []string{"tcp", "tcp6"} {
		for line := range strings.Lines(readFile(fmt.Sprintf("/proc/%d/net/%s", pid, table))) {
			var sending, receiving int
			_, _ = fmt.Sscanf(strings.Fields(line)[4], "%x:%x", &sending, &receiving) // The heading has no numbers.
			total += sending + receiving
		}
	}
	return total
}

func TestEgressProxyThatHangsDiesWithItsGateway(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc") // The gateway is the same on every backend.
	inet := newFakeInternet(t)
	c := inet.startSandbox(newHost(t, sharedDaemon(t), "default").withProfile("runc", allowing("site.test")))

	// The shim would kill the proxy too, but only once the container is deleted.
	proxy := c.proxyPid()
	require.NoError(t, syscall.Kill(proxy, syscall.SIGSTOP))
	require.NoError(t, syscall.Kill(c.gatewayPid(), syscall.SIGKILL))
	eventually(t, "the proxy to die", func() bool { return syscall.Kill(proxy, 0) != nil })
	assert.Equal(t, 137, c.finish().code)
}
