package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (c *container) gatewayPid() int {
	var stored struct{ Gateway struct{ Pid int } }
	require.NoError(c.host, json.Unmarshal([]byte(readFile(c.bundle()+"/bulkhead.json")), &stored))
	require.Contains(c.host, readFile(fmt.Sprintf("/proc/%d/cmdline", stored.Gateway.Pid)), "bulkhead-gateway")
	return stored.Gateway.Pid
}

// proxyPid returns the PID of the gateway's unprivileged child, which parses the sandbox's traffic.
func (c *container) proxyPid() int {
	var stored struct{ Proxy struct{ Pid int } }
	require.NoError(c.host, json.Unmarshal([]byte(readFile(c.bundle()+"/bulkhead.json")), &stored))
	require.Equal(c.host, proxyName+"\n", readFile(fmt.Sprintf("/proc/%d/comm", stored.Proxy.Pid)))
	return stored.Proxy.Pid
}

func TestEgressStaysShutWhateverDies(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	t.Run("the shim", func(t *testing.T) {
		onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, h *host) {
			if h.backend == "firecracker" {
				t.Skip("a VM's file server exits with the shim, so the workload can neither run the probe nor report")
			}
			ns, _ := inet.newConnectedNetns(t)
			work := t.TempDir()
			c := h.newContainer(newID(), `echo ready; until [ -e /work/go ]; do sleep 0.1; done
				/test/probe tcp `+otherAddress+`:7 2>/dev/null; echo $? >/work/code; exec sleep 1000`, ns.spec(),
				inet.withNetworkTools(t, ""), bind(work, "/work")).start(nil)
			c.awaitOutput("ready")
			// Stop containerd, which would otherwise remove the sandbox at once.
			require.NoError(t, h.cmd.Process.Signal(syscall.SIGSTOP))
			resume := func() { _ = h.cmd.Process.Signal(syscall.SIGCONT) }
			defer resume()
			require.NoError(t, syscall.Kill(c.shimPid(), syscall.SIGKILL))
			writeFile(t, work+"/go", "")
			eventually(t, "the workload's attempt", func() bool { return readFile(work+"/code") != "" })
			assert.Equal(t, "1\n", readFile(work+"/code"))
			resume()
			c.awaitCleanup()
			assert.Contains(t, ns.run("ip route"), "default via 10.200.")
		})
	})
	for name, pidOf := range map[string]func(*container) int{
		"the gateway": (*container).gatewayPid,
		"the proxy":   (*container).proxyPid,
	} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, egressProfile("public"), func(t *testing.T, h *host) {
				ns, _ := inet.newConnectedNetns(t)
				c := h.startIdle(ns.spec())
				require.NoError(t, syscall.Kill(pidOf(c), syscall.SIGKILL))
				assert.Equal(t, 137, c.finish().code)
				assert.Equal(t, "its network gateway ended", h.exitRecord(c.ID()).Reason)
				assert.Contains(t, ns.run("ip route"), "default via 10.200.")
			})
		})
	}
}

func TestEgressEndsAPodThatLosesItsGatewayAndGivesItsInterfaceBack(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	for _, mode := range []string{"allowlist", "none"} {
		t.Run(mode, func(t *testing.T) {
			onEachBackendIn(t, "k8s.io", egressProfile(mode), func(t *testing.T, h *host) {
				if mode == "none" && !h.usesHostKernel() {
					t.Skip("a sandbox with its own network stack needs no gateway to have no network")
				}
				ns, _ := inet.newConnectedNetns(t)
				const settings = "ip -brief address; ip route; ip -6 route"
				before := ns.run(settings)
				pause := h.startPod(ns.spec())
				app := h.startIdle(inPod(pause))
				unstarted := h.newContainer(newID(), runForever, inPod(pause))
				require.NoError(t, unstarted.create(nil))
				require.NoError(t, syscall.Kill(pause.gatewayPid(), syscall.SIGKILL))
				for _, c := range []*container{pause, app, unstarted} {
					assert.Equal(t, 137, c.finish().code)
					assert.Equal(t, "its network gateway ended", h.exitRecord(c.ID()).Reason)
				}
				assert.ElementsMatch(t, strings.Fields(before), strings.Fields(ns.run(settings)))
				inNetns(t, ns.path, func() {
					conn, err := net.DialTimeout("tcp", otherAddress+":7", waitTimeout)
					require.NoError(t, err, "no rule is left in the namespace")
					require.NoError(t, conn.Close())
				})
				ns.run("ip link delete eth0") // A CNI plugin's DEL does this.
			})
		})
	}
}

func TestEgressGivesAPodsInterfaceBackWhenItsPauseContainerIsDeletedFirst(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onEachBackendIn(t, "k8s.io", egressProfile("allowlist"), func(t *testing.T, h *host) {
		ns, _ := inet.newConnectedNetns(t)
		pause := h.startPod(ns.spec())
		app := h.startIdle(inPod(pause))
		pause.signal(syscall.SIGKILL)
		pause.finish()
		assert.Contains(t, ns.run("ip route"), "default via 10.200.")
		assert.Equal(t, 137, app.finish().code)
		assert.NotEmpty(t, h.exitRecord(app.ID()).Reason)
	})
}
