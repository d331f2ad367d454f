package integration

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEgressGoesOnBesideStalledDownloads(t *testing.T) {
	notUnderEmulation(t, "it moves hundreds of megabytes")
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	// Each download first runs at full speed, which is what makes the kernel grow its buffers.
	const stallThenFetch = `import socket, subprocess
stalled = []
for _ in range(100):
    s = socket.socket()
    s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32768)
    s.settimeout(60)
    s.connect(("site.test", 80))
    s.sendall(b"GET /zeros/64 HTTP/1.1\r\nHost: site.test\r\n\r\n")
    stalled.append(s.makefile("rb"))
    stalled[-1].read(1 << 20)
subprocess.run("curl -sSf -m 60 -o /dev/null http://site.test/zeros/20", shell=True, check=True)
print(sum(len(download.read(1 << 20)) for download in stalled) >> 20)`

	onEachBackend(t, allowing("site.test:80")+"limits.memory = '96MiB'", func(t *testing.T, h *host) {
		assert.Equal(t, "100\n", inet.startSandbox(h).succeeds("python3 -c '"+stallThenFetch+"'"))
	})
}

func TestEgressOfABusySandboxCanBeChanged(t *testing.T) {
	notUnderEmulation(t, "nothing finishes there on a twentieth of a core")
	needBackend(t, "runc") // Only there do the workload's processes compete with the proxy one by one.
	inet := newFakeInternet(t)
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", allowing("site.test"))
	c := inet.startSandbox(h)

	// The loops start before the quota is set, and wait at a FIFO. They would otherwise keep the shell from starting the rest.
	gate := `mkfifo /tmp/go; for i in $(seq 500); do (read _ </tmp/go; while :; do :; done) & done; echo ready; wait`
	c.startExec(gate, nil, nil).awaitOutput("ready")
	setQuota := func(quota int64) {
		resources := &specs.LinuxResources{CPU: &specs.LinuxCPU{Quota: &quota, Period: new(uint64(100_000))}}
		require.NoError(t, c.task.Update(h.ctx, containerd.WithResources(resources)))
	}
	setQuota(5_000)
	writeFile(t, fmt.Sprintf("/proc/%d/root/tmp/go", c.Pid()), "")

	// A change that takes 30 seconds kills the sandbox.
	for range 4 {
		time.Sleep(500 * time.Millisecond)
		began := time.Now()
		h.operate("network", "revoke", c.ID(), "site.test")
		t.Log("the change took", time.Since(began))
	}
	assertProxyIsCharged(t, c, cgroupV2())

	setQuota(-1)
	c.signal(syscall.SIGKILL)
	assert.Equal(t, 137, c.finish().code)
	assert.Empty(t, h.exitRecord(c.ID()).Reason)
}

func TestEgressHoldsWithMoreAddressesThanTheKernelGetsRulesFor(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc") // The gateway is the same on every backend.
	inet := newFakeInternet(t)
	allowed := []string{listedAddress + ":7", listedPrivate + ":7"}
	for i := range 20_000 {
		allowed = append(allowed, fmt.Sprintf("11.%d.%d.0/24:%d", i>>8, i&255, 1+i%1000))
	}
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", allowing(allowed...))
	c := inet.startSandbox(h)

	c.succeeds("/test/probe tcp " + listedPrivate + ":7")
	c.succeeds("/test/probe udp " + listedAddress + ":7")
	c.isBlocked("/test/probe tcp " + otherAddress + ":7")
	h.operate("network", "revoke", c.ID(), listedAddress)
	c.isBlocked("/test/probe udp " + listedAddress + ":7")
}

func TestEgressLetsAPortBeUsedAgainRightAfterAReset(t *testing.T) {
	slowUnderEmulation(t)
	needBackend(t, "runc") // The gateway is the same on every backend.
	inet := newFakeInternet(t)
	c := inet.startSandbox(newHost(t, sharedDaemon(t), "default").withProfile("runc", allowing("echo.test:12")))

	const twice = `import socket
for _ in range(2):
    s = socket.create_connection(("echo.test", 12), 60, source_address=("", 40000))
    s.sendall(bytes(1))
    print(len(s.recv(1)))
    try:
        while True: s.sendall(bytes(65536))
    except ConnectionError: s.close()`
	assert.Equal(t, "1\n1\n", c.succeeds("python3 -c '"+twice+"'"))
}
