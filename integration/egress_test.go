package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	searchingResolvConf = "nameserver " + resolverAddress + "\nsearch team.svc.cluster.test svc.cluster.test\noptions ndots:5\n"
	curl                = "curl -sSf -m 60 -o /dev/null "
)

// egressProfile lets the tests borrow programs.
func egressProfile(mode string) string {
	return fmt.Sprintf(`waive = ['mount.protected']
network.egress = %q
network.resolvers = [%q]
network.allow = ['site.test:443', 'site.test:80', 'six.test:443', 'alias.test:443', '*.wild.test:443', 'rebind.test', 'echo.test',
	'api.team.svc.cluster.test', '%s', '10.9.5.0/24:7']
`, mode, resolverAddress, listedAddress)
}

// egressCases has each command, and the strictest mode in which it must work.
var egressCases = []struct{ name, strictest, command string }{
	{"curl to an allowed name", "allowlist", curl + "https://site.test/"},
	{"two requests on one HTTP connection", "allowlist", curl + "http://site.test/ -o /dev/null http://site.test/"},
	{"git", "allowlist", "git clone -q https://site.test/repo/.git /tmp/clone"},
	{"pip, through a wildcard", "allowlist", "python3 -m pip download -q --no-cache-dir --disable-pip-version-check --retries 0 --timeout 60 -d /tmp -i https://site.test/simple tool"},
	{"a CNAME", "allowlist", curl + "https://alias.test/"},
	{"IPv6 to an allowed name", "allowlist", curl + "https://six.test/"},
	{"a search domain", "allowlist", "/test/probe tcp api:7"},
	{"DNS over TCP", "allowlist", "/test/probe dns " + resolverAddress + ":53 site.test"},
	{"another protocol to a name", "allowlist", "/test/probe tcp echo.test:7"},
	{"UDP to a name", "allowlist", "/test/probe udp echo.test:7"},
	{"ICMP to a name", "allowlist", "/test/probe ping echo.test"},
	{"TCP to a listed address", "allowlist", "/test/probe tcp " + listedAddress + ":7"},
	{"a download from a listed address", "allowlist", curl + "http://" + listedAddress + "/zeros/4"},
	{"UDP to a listed private range", "allowlist", "/test/probe udp " + listedPrivate + ":7"},
	{"a raw frame to a listed address", "allowlist", "/test/probe raw " + listedAddress + ":7"},

	{"another name", "public", curl + "https://other.test/"},
	{"another address", "public", "/test/probe tcp " + otherAddress + ":7"},
	{"another port of an allowed name", "public", "/test/probe tcp site.test:7"},
	{"UDP", "public", "/test/probe udp " + otherAddress + ":7"},
	{"QUIC's port of an allowed name", "public", "/test/probe udp site.test:443"},
	{"ICMP", "public", "/test/probe ping " + otherAddress},
	{"TCP over IPv6", "public", "/test/probe tcp [" + otherAddress6 + "]:7"},
	{"a download over IPv6", "public", curl + "http://[" + otherAddress6 + "]/zeros/4"},
	{"UDP over IPv6", "public", "/test/probe udp [" + otherAddress6 + "]:7"},
	{"a raw frame", "public", "/test/probe raw " + otherAddress + ":7"},
	{"a false SNI", "public", curl + "--connect-to ::site.test: https://shared.test/"},
	{"no SNI", "public", curl + "-k https://" + siteAddress + "/"},
	{"a false Host", "public", curl + "-H Host:shared.test http://site.test/"},
	{"a false Host in a second request", "public", curl + "http://site.test/ --next -sSf -o /dev/null -H Host:shared.test http://site.test/"},

	{"a private address", "open", "/test/probe tcp " + privateAddress + ":7"},
	{"a private IPv6 address", "open", "/test/probe tcp [" + privateAddress6 + "]:7"},
	{"another port of a listed range", "open", curl + "http://" + listedPrivate + "/"},
	{"a link-local address", "open", curl + "http://" + linkLocal + "/"},
	{"the node's public address", "open", "/test/probe tcp " + nodeAddress + ":7"},
	{"a neighbour's public address", "open", "/test/probe tcp [2001:db8:2:$SUBNET::99]:7"},
	{"a raw frame to a private address", "open", "/test/probe raw " + privateAddress + ":7"},
	{"rebinding", "open", curl + "http://rebind.test/"},
	{"a second resolver", "open", "/test/probe dns " + secondResolver + ":53 secret.test"},
	{"a second resolver over UDP", "open", "busybox nslookup -type=a secret.test. " + secondResolver},
}

var egressModes = []string{"open", "public", "allowlist", "none"}

func TestEgressModes(t *testing.T) {
	i := newInternet(t)
	rawSockets := fmt.Sprintf("[backends.gvisor]\npath = %q", script(t, t.TempDir()+"/runsc", `exec runsc --net-raw --allow-packet-socket-write "$@"`))
	var commands strings.Builder
	for _, c := range egressCases {
		fmt.Fprintf(&commands, "set -f; %s >&2; echo $?\n", c.command)
	}
	for rank, mode := range egressModes {
		t.Run(mode, func(t *testing.T) {
			onEachBackend(t, egressProfile(mode)+rawSockets, func(t *testing.T, n *node) {
				network, _ := i.connected(t)
				const settings = "ip -brief address; ip route; ip -6 route"
				before := network.run(settings)
				i.namesAsked()
				b := n.define(newID(), commands.String()+"echo done", network.spec(), i.clients(t, searchingResolvConf),
					oci.WithEnv([]string{fmt.Sprint("SUBNET=", i.subnets)})).start(nil)
				within(t, 10*patience, "every case", func() bool { return strings.Contains(b.stdout.String(), "done") })
				got := b.finish()
				for j, code := range strings.Fields(got.stdout)[:len(egressCases)] {
					c := egressCases[j]
					assert.Equal(t, rank <= slices.Index(egressModes, c.strictest), code == "0", "%s ended with %s", c.name, code)
					assert.NotEqual(t, "28", code, "%s must not hang", c.name)
				}
				if t.Failed() {
					t.Log(got.stderr)
				}
				if mode == "allowlist" {
					assert.Equal(t, []string{"alias.test.", "api.team.svc.cluster.test.", "echo.test.", "files.wild.test.", "rebind.test.", "site.test.", "six.test."}, i.namesAsked())
				}
				if n.backend == "runc" || mode != "open" && mode != "none" {
					assert.ElementsMatch(t, strings.Fields(before), strings.Fields(network.run(settings)), "the namespace is given back as it was")
				}
			})
		})
	}
}

// attempts returns a container's egress records, as text.
func (n *node) attempts(id string) (found []string) {
	for _, r := range n.records(id) {
		if r.Event == "egress" {
			found = append(found, strings.Join(strings.Fields(fmt.Sprint(r.Action, " ", r.Protocol, " ", r.Name, " ", r.Address, " ", r.Allow)), " "))
		}
	}
	return found
}

func TestEgressThatIsBlockedIsAuditedWithItsFix(t *testing.T) {
	i := newInternet(t)
	onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, n *node) {
		network, _ := i.connected(t)
		// The resolver that the workload was given does not exist.
		b := n.define(newID(), `for i in 1 2 3; do /test/probe tcp other.test:7; /test/probe tcp site.test:7; done; /test/probe tcp rebind.test:7
			wget --header Host:shared.test http://site.test/`, network.spec(), i.clients(t, "nameserver 127.0.0.53\nsearch svc.cluster.test\noptions ndots:5\n")).start(nil)
		b.finish()
		assert.ElementsMatch(t, []string{
			"blocked dns other.test [other.test]",
			"blocked tcp site.test 203.0.113.10 [site.test:7]",
			"blocked tcp rebind.test 10.9.0.5 [rebind.test 10.9.0.5:7]",
			"blocked tcp shared.test 203.0.113.10 [shared.test:80]",
		}, n.attempts(b.ID()))
		assert.Contains(t, command(nil, "bulkhead", "audit", "--file", n.auditLog, b.ID()).stdout, `blocked tcp site.test 203.0.113.10:7; it needs network.allow = ["site.test:7"]`)
	})
}

func TestEgressInAuditModeGivesTheListThatARunNeeds(t *testing.T) {
	i := newInternet(t)
	const work = "set -e; wget -q -O- http://site.test/; wget -q -O- http://other.test/; /test/probe udp api:7; /test/probe tcp [" + otherAddress6 + "]:7"
	const profile = "waive = ['mount.protected']\nnetwork.egress = 'allowlist'\n"
	onEachBackend(t, profile+"mode = 'audit'\nnetwork.allow = ['site.test']", func(t *testing.T, n *node) {
		network, _ := i.connected(t)
		want := result{stdout: "served\nserved\n"}
		require.Equal(t, want, n.run(work, network.spec(), i.clients(t, searchingResolvConf)))
		needed := command(nil, "bulkhead", "audit", "--file", n.auditLog, "--allow-list").stdout
		assert.Equal(t, strings.Fields(`network.allow = [ "10.9.5.5:7", "[2001:db8:1::20]:7", "api.team.svc.cluster.test:7", "other.test:80", "site.test", ]`), strings.Fields(needed))

		// The node's own resolver is the default.
		defer write(t, "/etc/resolv.conf", read("/etc/resolv.conf"))
		write(t, "/etc/resolv.conf", "nameserver "+resolverAddress+"\n")
		assert.Equal(t, want, n.withProfile(n.backend, profile+needed).run(work, network.spec(), i.clients(t, searchingResolvConf)))
	})
}

func TestEgressHoldsWheneverTheClientWiresTheNetwork(t *testing.T) {
	i := newInternet(t)
	const both = "wget -q -O- http://site.test/; /test/probe tcp " + otherAddress + ":7 2>/dev/null"
	want := result{stdout: "served\n", code: 1}
	t.Run("before Start", func(t *testing.T) {
		onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, n *node) {
			// Neither the spec nor the image has a resolv.conf.
			b := n.define(newID(), both, withProbe(t, "/test/probe"))
			require.NoError(t, b.create(nil))
			i.plugIn(t, fmt.Sprintf("/proc/%d/ns/net", b.Pid()), "eth0")
			require.NoError(t, b.Start(n.ctx))
			assert.Equal(t, want, b.finish())
		})
	})
	t.Run("in a pod", func(t *testing.T) {
		inNamespace(t, "k8s.io", egressProfile("allowlist"), func(t *testing.T, n *node) {
			network, _ := i.connected(t)
			assert.Equal(t, want, n.run(both, inPod(n.startPod(network.spec())), i.clients(t, searchingResolvConf)))
		})
	})
	t.Run("for an exec before Start, and after it", func(t *testing.T) {
		needBackend(t, "runc") // the others run no exec that early
		n := newNode(t, sharedDaemon(t), "default").withProfile("runc", egressProfile("allowlist"))
		network, _ := i.connected(t)
		b := n.define(newID(), forever, network.spec(), i.clients(t, ""))
		require.NoError(t, b.create(nil))
		assert.Equal(t, want, b.exec(both))
		require.NoError(t, b.Start(n.ctx))
		shell(t, "ip link add late type veth peer name eth1 netns "+network.path)
		eventually(t, "the late interface to go", func() bool { return strings.Contains(read(n.auditLog), "removed the interface eth1") })
		assert.NotContains(t, network.run("ip link"), "eth1")
	})
}

func TestEgressLeavesInboundConnectionsAlone(t *testing.T) {
	i := newInternet(t)
	onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, n *node) {
		network, address := i.connected(t)
		n.define(newID(), "head -c 300000 /dev/zero >/tmp/index.html; httpd -h /tmp; "+forever, network.spec()).start(nil).await("ready")
		for _, host := range []string{address, fmt.Sprintf("[2001:db8:2:%d::2]", i.subnets)} {
			assert.Len(t, fetch("http://"+host+"/"), 300000)
		}
	})
}

func TestEgressReachesAResolverInsideTheNamespace(t *testing.T) {
	i := newInternet(t)
	for _, mode := range egressModes[:3] {
		t.Run(mode, func(t *testing.T) {
			profile := fmt.Sprintf("waive = ['mount.protected']\nnetwork.egress = %q\nnetwork.allow = ['db', '%s:7']", mode, privateAddress)
			onEachBackend(t, profile, func(t *testing.T, n *node) {
				network, _ := i.connected(t)
				dockers := &internet{t: t}
				inNetwork(t, network.path, func() { dockers.resolve("127.0.0.11", []string{"db. A " + privateAddress}) })
				got := n.run("/test/probe dns 127.0.0.11:53 leak.test >/dev/null 2>&1; /test/probe tcp db:7", network.spec(), i.clients(t, "nameserver 127.0.0.11\noptions ndots:0\n"))
				assert.Equal(t, result{}, got)
				if mode == "allowlist" {
					assert.Equal(t, []string{"db."}, dockers.namesAsked())
				}
			})
		})
	}
}

func (b *box) gatewayPid() int {
	var stored struct{ Gateway struct{ Pid int } }
	require.NoError(b.n, json.Unmarshal([]byte(read(b.bundle()+"/bulkhead.json")), &stored))
	require.Contains(b.n, read(fmt.Sprintf("/proc/%d/cmdline", stored.Gateway.Pid)), "bulkhead-gateway")
	return stored.Gateway.Pid
}

func TestEgressStaysShutWhateverDies(t *testing.T) {
	i := newInternet(t)
	t.Run("the shim", func(t *testing.T) {
		onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, n *node) {
			network, _ := i.connected(t)
			work := t.TempDir()
			b := n.define(newID(), `echo ready; until [ -e /work/go ]; do sleep 0.1; done
				/test/probe tcp `+otherAddress+`:7 2>/dev/null; echo $? >/work/code; exec sleep 1000`, network.spec(), i.clients(t, ""), bind(work, "/work")).start(nil)
			b.await("ready")
			// containerd would remove the sandbox at once.
			require.NoError(t, n.cmd.Process.Signal(syscall.SIGSTOP))
			resume := func() { _ = n.cmd.Process.Signal(syscall.SIGCONT) }
			defer resume()
			require.NoError(t, syscall.Kill(b.shimPid(), syscall.SIGKILL))
			write(t, work+"/go", "")
			eventually(t, "the workload's attempt", func() bool { return read(work+"/code") != "" })
			assert.Equal(t, "1\n", read(work+"/code"))
			resume()
			eventually(t, "the clean-up", func() bool { return read(b.bundle()+"/config.json") == "" })
			assert.Contains(t, network.run("ip route"), "default via 10.200.")
		})
	})
	t.Run("the gateway", func(t *testing.T) {
		onEachBackend(t, egressProfile("public"), func(t *testing.T, n *node) {
			network, _ := i.connected(t)
			b := n.serve(network.spec())
			require.NoError(t, syscall.Kill(b.gatewayPid(), syscall.SIGKILL))
			assert.Equal(t, 137, b.finish().code)
			assert.Equal(t, "its network gateway ended", n.exitRecord(b.ID()).Reason)
			assert.Contains(t, network.run("ip route"), "default via 10.200.")
		})
	})
}

func TestEgressHoldsAgainstNetAdmin(t *testing.T) {
	i := newInternet(t)
	admin := oci.WithAddedCapabilities([]string{"CAP_NET_ADMIN"})
	onEachBackend(t, egressProfile("public")+"capabilities.allow = ['NET_ADMIN']", func(t *testing.T, n *node) {
		if n.backend == "runc" {
			assert.Contains(t, n.refusal("backend.none", admin), "cannot enforce egress public against CAP_NET_ADMIN")
			_, err := n.serve().addExec("true", nil, func(p *specs.Process) { p.Capabilities.Bounding = []string{"CAP_NET_ADMIN"} })
			n.requireRefused("floor.capability", err)
			return
		}
		network, _ := i.connected(t)
		got := n.run("busybox ip route add "+privateAddress+" dev eth0 && { /test/probe tcp "+privateAddress+":7; echo $?; /test/probe tcp "+otherAddress+":7; }",
			network.spec(), i.clients(t, ""), admin)
		assert.Equal(t, "1\n", got.stdout, got.stderr)
		assert.Zero(t, got.code)
	})
}

func TestEgressEndsAPodThatLosesItsGatewayAndGivesItsInterfaceBack(t *testing.T) {
	i := newInternet(t)
	for _, mode := range []string{"allowlist", "none"} {
		t.Run(mode, func(t *testing.T) {
			inNamespace(t, "k8s.io", egressProfile(mode), func(t *testing.T, n *node) {
				if mode == "none" && !n.onRunc() {
					t.Skip("a sandbox with its own network stack needs no gateway to have no network")
				}
				network, _ := i.connected(t)
				const settings = "ip -brief address; ip route; ip -6 route"
				before := network.run(settings)
				pause := n.startPod(network.spec())
				app, unstarted := n.serve(inPod(pause)), n.define(newID(), forever, inPod(pause))
				require.NoError(t, unstarted.create(nil))
				require.NoError(t, syscall.Kill(pause.gatewayPid(), syscall.SIGKILL))
				for _, b := range []*box{pause, app, unstarted} {
					assert.Equal(t, 137, b.finish().code)
					assert.Equal(t, "its network gateway ended", n.exitRecord(b.ID()).Reason)
				}
				assert.ElementsMatch(t, strings.Fields(before), strings.Fields(network.run(settings)))
				inNetwork(t, network.path, func() {
					conn, err := net.DialTimeout("tcp", otherAddress+":7", patience)
					require.NoError(t, err, "no rule is left in the namespace")
					require.NoError(t, conn.Close())
				})
				network.run("ip link delete eth0") // as a CNI plugin's DEL does
			})
		})
	}
}

func TestEgressGivesAPodsInterfaceBackWhenItsPauseContainerIsDeletedFirst(t *testing.T) {
	i := newInternet(t)
	inNamespace(t, "k8s.io", egressProfile("allowlist"), func(t *testing.T, n *node) {
		network, _ := i.connected(t)
		pause := n.startPod(network.spec())
		app := n.serve(inPod(pause))
		pause.signal(syscall.SIGKILL)
		pause.finish()
		assert.Contains(t, network.run("ip route"), "default via 10.200.")
		assert.Equal(t, 137, app.finish().code)
		assert.NotEmpty(t, n.exitRecord(app.ID()).Reason)
	})
}

func TestEgressHoldsInEveryOrderOfCalls(t *testing.T) {
	i := newInternet(t)
	const attempts = "/test/probe tcp " + otherAddress + ":7; echo $?; /test/probe tcp " + listedAddress + ":7; echo $?"
	// An early process on runc brings the gateway up, which then removes the later interface.
	expect := func(t *testing.T, n *node, earlyErr error, got result) {
		if n.onRunc() {
			assert.Equal(t, "1\n1\n", got.stdout, got.stderr)
			return
		}
		assert.ErrorIs(t, earlyErr, errdefs.ErrFailedPrecondition)
		assert.Equal(t, "1\n0\n", got.stdout, got.stderr)
	}
	wire := func(t *testing.T, n *node, b *box) {
		path := fmt.Sprintf("/proc/%d/ns/net", b.Pid())
		if !n.onRunc() {
			i.plugIn(t, path, "eth0")
			return
		}
		shell(t, "ip link add late type veth peer name eth0 netns "+path)
		eventually(t, "the interface to go", func() bool { return strings.Contains(read(n.auditLog), "removed the interface eth0") })
	}
	for name, program := range map[string]string{"an exec before Start": "true", "a failed exec before Start": "/missing"} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, n *node) {
				b := n.define(newID(), attempts, withProbe(t, "/test/probe"))
				require.NoError(t, b.create(nil))
				early, err := b.addExec("", nil, func(p *specs.Process) { p.Args = []string{program} })
				require.NoError(t, err)
				earlyErr := early.Start(n.ctx)
				wire(t, n, b)
				require.NoError(t, b.Start(n.ctx))
				expect(t, n, earlyErr, b.finish())
			})
		})
	}
	t.Run("a member before its pause container", func(t *testing.T) {
		inNamespace(t, "k8s.io", egressProfile("allowlist"), func(t *testing.T, n *node) {
			id := newID()
			pause := n.define(id, "exec sleep 1000", podAnnotations("sandbox", id))
			require.NoError(t, pause.create(nil))
			early := n.define(newID(), "true", inPod(pause))
			require.NoError(t, early.create(nil))
			earlyErr := early.Start(n.ctx)
			wire(t, n, pause)
			require.NoError(t, pause.Start(n.ctx))
			expect(t, n, earlyErr, n.run(attempts, inPod(pause), withProbe(t, "/test/probe")))
		})
	})
	t.Run("an interface after Start", func(t *testing.T) {
		onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, n *node) {
			network, _ := i.connected(t)
			b := n.serve(network.spec(), withProbe(t, "/test/probe"))
			if !n.onRunc() {
				network.run("ip tuntap add bulkhead9 mode tap")
			}
			shell(t, "ip link add late type veth peer name eth1 netns "+network.path)
			t.Cleanup(func() { command(nil, "ip", "link", "delete", "late") })
			eventually(t, "the interface to go", func() bool { return strings.Contains(read(n.auditLog), "removed the interface eth1") })
			assert.Equal(t, "1\n0\n", b.exec(attempts).stdout)
			assert.Equal(t, !n.onRunc(), strings.Contains(network.run("ip link"), "bulkhead9"), "a TAP device that may be a VM's stays")
		})
	})
}
