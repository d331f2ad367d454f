package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// firstRelease is the commit that the upgrade tests start from. make tools builds it.
const firstRelease = "e778ee0"

// installation is a prefix that bulkhead is installed in, with a containerd that finds the shim there.
type installation struct {
	t      *testing.T
	prefix string
	daemon *daemon
}

// installFirstRelease runs the first release's installer, and starts a containerd.
func installFirstRelease(t *testing.T) *installation {
	release := filepath.Join(toolsDir, "release-"+firstRelease)
	if _, err := os.Stat(release); err != nil {
		lookup := runCommand(nil, "git", "cat-file", "-e", firstRelease+"^{commit}")
		if lookup.code != 0 {
			t.Skipf("the git history lacks commit %s, which this test upgrades from", firstRelease)
		}
		t.Fatalf("%s is missing; run make tools", release)
	}
	mountForTest(t, "tmpfs", "/etc/bulkhead", "tmpfs", 0, "mode=755") // The installer writes a policy there.

	inst := &installation{t: t, prefix: t.TempDir()}
	inst.installFrom(release)
	require.Contains(t, inst.bulkhead("--version"), firstRelease)
	inst.daemon = ownDaemon(t, daemonWithPath(inst.prefix+"/bin"))
	return inst
}

func (inst *installation) installFrom(dir string) {
	got := runCommand(nil, dir+"/bulkhead", "install", "--prefix", inst.prefix, "--containerd-config",
		inst.prefix+"/config.toml")
	require.Zero(inst.t, got.code, got.stderr)
}

// upgrade runs this build's installer over the first release. The running shims and containerd are not restarted.
func (inst *installation) upgrade() {
	inst.installFrom(binDir)
	require.Equal(inst.t, bulkhead("--version").stdout, inst.bulkhead("--version"))
}

// bulkhead returns the output of the installed command line.
func (inst *installation) bulkhead(args ...string) string {
	inst.t.Helper()
	got := runCommand(nil, inst.prefix+"/bin/bulkhead", args...)
	require.Zero(inst.t, got.code, got.stderr)
	return got.stdout
}

// isCurrent reports whether a process runs the installed file of a program, and not one that an upgrade replaced.
func (inst *installation) isCurrent(pid int, program string) bool {
	running := must(os.Stat(fmt.Sprintf("/proc/%d/exe", pid)))
	return os.SameFile(running, must(os.Stat(inst.prefix+"/bin/"+program)))
}

// ps maps the ID of each container that bulkhead ps lists to its backend and status.
func (inst *installation) ps() map[string]string {
	var rows []struct{ ID, Backend, Status string }
	require.NoError(inst.t, json.Unmarshal([]byte(inst.bulkhead("ps", "--json")), &rows))
	listed := map[string]string{}
	for _, row := range rows {
		listed[row.ID] = row.Backend + " " + row.Status
	}
	return listed
}

// upgradeFromFirstRelease runs a subtest on runc and on gVisor, on a host that has the first release installed.
func upgradeFromFirstRelease(t *testing.T, settings string, test func(t *testing.T, h *host, inst *installation)) {
	for _, backend := range []string{"runc", "gvisor"} {
		t.Run(backend, func(t *testing.T) {
			needBackend(t, backend)
			inst := installFirstRelease(t)
			test(t, newHost(t, inst.daemon, "k8s.io").withProfile(backend, settings), inst)
		})
	}
}

func TestUpgradeKeepsContainersAndPodsWorking(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	upgradeFromFirstRelease(t, "monitor.events = ['exec']", func(t *testing.T, h *host, inst *installation) {
		// The first release starts two containers and a pod.
		stopped := h.newContainer(newID(), "trap 'echo after the upgrade; exit 7' TERM; "+runForever).start(nil)
		stopped.awaitOutput("ready")
		crashed := h.startIdle(bind(t.TempDir(), "/data"))
		pause := h.startPod()
		server := h.newContainer(newID(), webServer, inPod(pause)).start(nil)
		server.awaitOutput("ready")
		all := []*container{stopped, crashed, pause, server}

		inst.upgrade()

		// The new command line lists them and reads their records, and their old shims still run execs.
		listed := inst.ps()
		assert.Len(t, listed, len(all))
		for _, c := range all {
			require.False(t, inst.isCurrent(c.shimPid(), "bulkhead-resident"), "the shim must be the first release's")
			assert.Equal(t, h.backend+" running", listed[c.ID()])
			assert.Contains(t, inst.bulkhead("audit", "--policy", h.policy, c.ID()), "profile test, on "+h.backend)
			assert.Equal(t, result{stdout: "inside\n", code: 3}, c.exec("echo inside; exit 3"))
		}

		// A container that joins the pod gets the pod's old shim, and any other gets a new one.
		member := h.startIdle(inPod(pause))
		assert.Equal(t, pause.shimPid(), member.shimPid())
		assert.Equal(t, result{stdout: "served\n"}, member.exec("wget -qO- http://127.0.0.1:8080/"))
		assert.True(t, inst.isCurrent(h.startIdle().shimPid(), "bulkhead-resident"))

		// An old shim still delivers output and the exit code, and records them.
		stopped.signal(syscall.SIGTERM)
		assert.Equal(t, result{stdout: "ready\nafter the upgrade\n", code: 7}, stopped.finish())
		summary := inst.bulkhead("audit", "--policy", h.policy, stopped.ID())
		assert.Contains(t, summary, "code 7")
		assert.Contains(t, summary, "echo inside; exit 3")

		// The new release cleans up after old shims that crash. The host's leak check then finds nothing.
		crashed.killShim()
		pause.killShim()
		for _, c := range []*container{crashed, pause, server, member} {
			c.awaitCleanup()
			assert.Equal(t, "shim lost", h.exitRecord(c.ID()).Reason)
			assert.NotContains(t, inst.ps(), c.ID())
		}
	})
}

func TestUpgradeKeepsEgressRulesAndAnOldShimStartsTheNewGateway(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inet := newFakeInternet(t)
	upgradeFromFirstRelease(t, egressProfile("allowlist"), func(t *testing.T, h *host, inst *installation) {
		// The first release starts a container, whose gateway is then the first release's too.
		runningNetns, _ := inet.newConnectedNetns(t)
		running := h.startIdle(runningNetns.spec())
		// It also creates a pod. A gateway starts with its sandbox, so this one has none yet.
		podNetns, _ := inet.newConnectedNetns(t)
		pause := h.newPod(podNetns.spec())
		require.NoError(t, pause.create(nil))

		inst.upgrade()

		require.NoError(t, pause.Start(h.ctx))
		member := h.startIdle(inPod(pause))
		require.False(t, inst.isCurrent(running.gatewayPid(), "bulkhead-gateway"),
			"the gateway must be the first release's")
		require.False(t, inst.isCurrent(member.shimPid(), "bulkhead-resident"), "the shim must be the first release's")
		require.True(t, inst.isCurrent(pause.gatewayPid(), "bulkhead-gateway"), "the old shim must start the new gateway")

		// Both gateways enforce the allow-list, and report to their old shims.
		const fetchBoth = "wget -qO- http://site.test/; wget -qO- http://other.test/ 2>/dev/null || echo blocked"
		for sandbox, workload := range map[*container]*container{running: running, pause: member} {
			assert.Equal(t, result{stdout: "served\nblocked\n"}, workload.exec(fetchBoth))
			eventually(t, "the blocked lookup in the audit log", func() bool {
				return strings.Contains(inst.bulkhead("audit", "--policy", h.policy, sandbox.ID()),
					"blocked dns other.test")
			})
		}

		// An old shim takes no changes, whichever gateway it has. The new command line says so, and the rules stay.
		for sandbox, workload := range map[*container]*container{running: running, pause: member} {
			for _, command := range [][]string{
				{"network", "allow", sandbox.ID(), "other.test:80"},
				{"network", "revoke", sandbox.ID(), "site.test"},
				{"policy", "reload", sandbox.ID()},
			} {
				got := runCommand(nil, inst.prefix+"/bin/bulkhead", command...)
				assert.NotZero(t, got.code, command)
				assert.Contains(t, got.stdout+got.stderr, "cannot be changed", command)
				assert.Contains(t, got.stdout+got.stderr, "earlier release", command)
			}
			assert.Equal(t, result{stdout: "served\nblocked\n"}, workload.exec(fetchBoth))
		}

		// When the shims crash, the new release stops both gateways and restores the network namespaces.
		running.killShim()
		pause.killShim()
		member.awaitCleanup()
		for _, ns := range []netns{runningNetns, podNetns} {
			assert.Contains(t, ns.run("ip route"), "default via 10.200.")
		}
		assert.Empty(t, inst.ps())
	})
}

func TestUpgradeLetsAnOldShimRunAModuleWithTheNewRunner(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inst := installFirstRelease(t)
	h := newHost(t, inst.daemon, "k8s.io").withProfile("wasm", "")
	pause := h.startPod()

	inst.upgrade()

	module := writeFile(t, t.TempDir()+"/tool.wasm", readFile(toolsDir+"/tool.wasm"))
	c := h.startIdle(inPod(pause), bind(module, "/tool.wasm", "ro"), oci.WithProcessArgs("/tool.wasm", "spin"))
	require.False(t, inst.isCurrent(c.shimPid(), "bulkhead-resident"), "the shim must be the first release's")
	assert.True(t, inst.isCurrent(int(c.Pid()), "bulkhead-wasm"), "the old shim must start the new runner")
	c.signal(syscall.SIGTERM)
	assert.Equal(t, result{stdout: "ready\n", code: 143}, c.finish())
	pause.killShim()
}
