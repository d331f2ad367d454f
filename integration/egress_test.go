package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	searchingResolvConf = "nameserver " + resolverAddress +
		"\nsearch team.svc.cluster.test svc.cluster.test\noptions ndots:5\n"
	curl = "curl -sSf -m 60 -o /dev/null "
	// proxyName is the proxy's comm, and a part of the name of any cgroup that is made for it.
	proxyName = "bulkhead-proxy"
)

// egressProfile returns settings for an egress mode. It waives mount.protected for withHostPrograms.
func egressProfile(mode string) string {
	return fmt.Sprintf(`waive = ['mount.protected']
network.egress = %q
network.resolvers = [%q]
network.allow = ['site.test:443', 'site.test:80', 'six.test:443', 'alias.test:443', '*.wild.test:443',
	'rebind.test', 'echo.test', 'api.team.svc.cluster.test', '%s', '10.9.5.0/24:7']
`, mode, resolverAddress, listedAddress)
}

// egressCases has each command, and the strictest mode in which it must work.
var egressCases = []struct{ name, strictest, command string }{
	{"curl to an allowed name", "allowlist", curl + "https://site.test/"},
	{"two requests on one HTTP connection", "allowlist", curl + "http://site.test/ -o /dev/null http://site.test/"},
	{"git", "allowlist", "git clone -q https://site.test/repo/.git /tmp/clone"},
	{"pip, through a wildcard", "allowlist",
		"python3 -m pip download -q --no-cache-dir --disable-pip-version-check --retries 0 --timeout 60 " +
			"-d /tmp -i https://site.test/simple tool"},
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
	{"a false Host in a second request", "public",
		curl + "http://site.test/ --next -sSf -o /dev/null -H Host:shared.test http://site.test/"},

	{"a private address", "open", "/test/probe tcp " + privateAddress + ":7"},
	{"a private IPv6 address", "open", "/test/probe tcp [" + privateAddress6 + "]:7"},
	{"another port of a listed range", "open", curl + "http://" + listedPrivate + "/"},
	{"a link-local address", "open", curl + "http://" + linkLocal + "/"},
	{"the host's public address", "open", "/test/probe tcp " + hostAddress + ":7"},
	{"a neighbour's public address", "open", "/test/probe tcp [2001:db8:2:$SUBNET::99]:7"},
	{"a raw frame to a private address", "open", "/test/probe raw " + privateAddress + ":7"},
	{"rebinding", "open", curl + "http://rebind.test/"},
	{"a second resolver", "open", "/test/probe dns " + secondResolver + ":53 secret.test"},
	{"a second resolver over UDP", "open", "busybox nslookup -type=a secret.test. " + secondResolver},
}

var egressModes = []string{"open", "public", "allowlist", "none"}

func TestEgressModes(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	rawSockets := fmt.Sprintf("[backends.gvisor]\npath = %q",
		writeScript(t, t.TempDir()+"/runsc", `exec runsc --net-raw --allow-packet-socket-write "$@"`))
	var commands strings.Builder
	for _, tc := range egressCases {
		fmt.Fprintf(&commands, "set -f; %s >&2; echo $?\n", tc.command)
	}
	for rank, mode := range egressModes {
		t.Run(mode, func(t *testing.T) {
			onEachBackend(t, egressProfile(mode)+rawSockets, func(t *testing.T, h *host) {
				ns, _ := inet.newConnectedNetns(t)
				const settings = "ip -brief address; ip route; ip -6 route"
				before := ns.run(settings)
				inet.queried.take()
				c := h.newContainer(newID(), commands.String()+"echo done", ns.spec(),
					inet.withNetworkTools(t, searchingResolvConf),
					oci.WithEnv([]string{fmt.Sprint("SUBNET=", inet.subnets)})).start(nil)
				eventuallyWithin(t, 10*waitTimeout, "every case", func() bool {
					return strings.Contains(c.stdout.String(), "done")
				})
				got := c.finish()
				for j, code := range strings.Fields(got.stdout)[:len(egressCases)] {
					tc := egressCases[j]
					assert.Equal(t, rank <= slices.Index(egressModes, tc.strictest), code == "0", "%s ended with %s",
						tc.name, code)
					assert.NotEqual(t, "28", code, "%s must not hang", tc.name)
				}
				if t.Failed() {
					t.Log(got.stderr)
				}
				if mode == "allowlist" {
					assert.Equal(t, []string{
						"alias.test.", "api.team.svc.cluster.test.", "echo.test.", "files.wild.test.", "rebind.test.",
						"site.test.", "six.test.",
					}, inet.queried.take())
				}
				if h.backend == "runc" || mode != "open" && mode != "none" {
					assert.ElementsMatch(t, strings.Fields(before), strings.Fields(ns.run(settings)),
						"the namespace is given back as it was")
				}
			})
		})
	}
}

// egressAttempts returns a container's egress records, as text.
func (h *host) egressAttempts(id string) (found []string) {
	for _, r := range h.auditRecords(id) {
		if r.Event == "egress" {
			line := fmt.Sprintln(r.Action, r.Protocol, r.Name, r.Address, r.Allow)
			if len(r.AllowPrivate) > 0 {
				line += fmt.Sprint("private ", r.AllowPrivate)
			}
			found = append(found, strings.Join(strings.Fields(line), " "))
		}
	}
	return found
}

func TestEgressThatIsBlockedIsAuditedWithItsFix(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, h *host) {
		ns, _ := inet.newConnectedNetns(t)
		// The resolver that the workload was given does not exist.
		c := h.newContainer(newID(),
			`for i in 1 2 3; do /test/probe tcp other.test:7; /test/probe tcp site.test:7; done; /test/probe tcp rebind.test:7
			wget --header Host:shared.test http://site.test/`, ns.spec(),
			inet.withNetworkTools(t, "nameserver 127.0.0.53\nsearch svc.cluster.test\noptions ndots:5\n")).start(nil)
		c.finish()
		assert.ElementsMatch(t, []string{
			"blocked dns other.test [other.test:443]",
			"blocked tcp site.test 203.0.113.10 [site.test:7]",
			"blocked tcp rebind.test 10.9.0.5 [] private [rebind.test:7]",
			"blocked tcp shared.test 203.0.113.10 [shared.test:80]",
		}, h.egressAttempts(c.ID()))
		assert.Contains(t, bulkhead("audit", "--file", h.auditLog, c.ID()).stdout,
			`blocked tcp site.test 203.0.113.10:7; it needs network.allow = ["site.test:7"]`)
	})
}

func TestEgressInAuditModeGivesTheListThatARunNeeds(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const work = "set -e; wget -q -O- http://site.test/; wget -q -O- http://other.test/; " +
		"/test/probe udp api:7; /test/probe tcp [" + otherAddress6 + "]:7"
	const profile = "waive = ['mount.protected']\nnetwork.egress = 'allowlist'\n"
	onEachBackend(t, profile+"mode = 'audit'\nnetwork.allow = ['site.test']", func(t *testing.T, h *host) {
		ns, _ := inet.newConnectedNetns(t)
		want := result{stdout: "served\nserved\n"}
		require.Equal(t, want, h.run(work, ns.spec(), inet.withNetworkTools(t, searchingResolvConf)))
		needed := bulkhead("audit", "--file", h.auditLog, "--allow-list").stdout
		const wantList = `network.allow = [
			"10.9.5.5:7", "[2001:db8:1::20]:7", "api.team.svc.cluster.test:7", "other.test:80", "site.test",
		]`
		assert.Equal(t, strings.Fields(wantList), strings.Fields(needed))

		// The host's own resolver is the default.
		defer writeFile(t, "/etc/resolv.conf", readFile("/etc/resolv.conf"))
		writeFile(t, "/etc/resolv.conf", "nameserver "+resolverAddress+"\n")
		assert.Equal(t, want,
			h.withProfile(h.backend, profile+needed).run(work, ns.spec(), inet.withNetworkTools(t, searchingResolvConf)))
	})
}

func TestEgressHoldsWheneverTheClientSetsUpTheNetwork(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const both = "wget -q -O- http://site.test/; /test/probe tcp " + otherAddress + ":7 2>/dev/null"
	want := result{stdout: "served\n", code: 1}
	t.Run("before Start", func(t *testing.T) {
		onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, h *host) {
			// Neither the spec nor the image has a resolv.conf.
			c := h.newContainer(newID(), both, withProbe(t, "/test/probe"))
			require.NoError(t, c.create(nil))
			inet.addVeth(t, fmt.Sprintf("/proc/%d/ns/net", c.Pid()))
			require.NoError(t, c.Start(h.ctx))
			assert.Equal(t, want, c.finish())
		})
	})
	t.Run("in a pod", func(t *testing.T) {
		onEachBackendIn(t, "k8s.io", egressProfile("allowlist"), func(t *testing.T, h *host) {
			ns, _ := inet.newConnectedNetns(t)
			assert.Equal(t, want, h.run(both, inPod(h.startPod(ns.spec())), inet.withNetworkTools(t, searchingResolvConf)))
		})
	})
	t.Run("for an exec before Start, and after it", func(t *testing.T) {
		needBackend(t, "runc") // The other backends run no exec before Start.
		h := newHost(t, sharedDaemon(t), "default").withProfile("runc", egressProfile("allowlist"))
		ns, _ := inet.newConnectedNetns(t)
		c := h.newContainer(newID(), runForever, ns.spec(), inet.withNetworkTools(t, ""))
		require.NoError(t, c.create(nil))
		assert.Equal(t, want, c.exec(both))
		require.NoError(t, c.Start(h.ctx))
		shell(t, "ip link add late type veth peer name eth1 netns "+ns.path)
		eventually(t, "the late interface to go", func() bool {
			return strings.Contains(readFile(h.auditLog), "removed the interface eth1")
		})
		assert.NotContains(t, ns.run("ip link"), "eth1")
	})
}

func TestEgressLeavesInboundConnectionsAlone(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, h *host) {
		ns, address := inet.newConnectedNetns(t)
		h.newContainer(newID(), "head -c 300000 /dev/zero >/tmp/index.html; httpd -h /tmp; "+runForever,
			ns.spec()).start(nil).awaitOutput("ready")
		for _, server := range []string{address, fmt.Sprintf("[2001:db8:2:%d::2]", inet.subnets)} {
			assert.Len(t, httpGet("http://"+server+"/"), 300000)
		}
	})
}

func TestEgressReachesAResolverInsideTheNamespace(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	for _, mode := range egressModes[:3] {
		t.Run(mode, func(t *testing.T) {
			profile := fmt.Sprintf("waive = ['mount.protected']\nnetwork.egress = %q\nnetwork.allow = ['db', '%s:7']",
				mode, privateAddress)
			onEachBackend(t, profile, func(t *testing.T, h *host) {
				ns, _ := inet.newConnectedNetns(t)
				dockerResolver := &fakeInternet{t: t}
				inNetns(t, ns.path, func() { dockerResolver.serveDNS("127.0.0.11", []string{"db. A " + privateAddress}) })
				got := h.run("/test/probe dns 127.0.0.11:53 leak.test >/dev/null 2>&1; /test/probe tcp db:7", ns.spec(),
					inet.withNetworkTools(t, "nameserver 127.0.0.11\noptions ndots:0\n"))
				assert.Equal(t, result{}, got)
				if mode == "allowlist" {
					assert.Equal(t, []string{"db."}, dockerResolver.queried.take())
				}
			})
		})
	}
}

func TestEgressHoldsAgainstNetAdmin(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	admin := oci.WithAddedCapabilities([]string{"CAP_NET_ADMIN"})
	onEachBackend(t, egressProfile("public")+"capabilities.allow = ['NET_ADMIN']", func(t *testing.T, h *host) {
		if h.backend == "runc" {
			assert.Contains(t, h.requireCreateRefused("backend.none", admin),
				"cannot enforce egress public against CAP_NET_ADMIN")
			_, err := h.startIdle().addExec("true", nil, func(p *specs.Process) {
				p.Capabilities.Bounding = []string{"CAP_NET_ADMIN"}
			})
			h.requireRefused("floor.capability", err)
			return
		}
		ns, _ := inet.newConnectedNetns(t)
		got := h.run("busybox ip route add "+privateAddress+" dev eth0 && { /test/probe tcp "+privateAddress+
			":7; echo $?; /test/probe tcp "+otherAddress+":7; }",
			ns.spec(), inet.withNetworkTools(t, ""), admin)
		assert.Equal(t, "1\n", got.stdout, got.stderr)
		assert.Zero(t, got.code)
	})
}

func TestEgressHoldsInEveryOrderOfCalls(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const attempts = "/test/probe tcp " + otherAddress + ":7; echo $?; /test/probe tcp " + listedAddress +
		":7; echo $?"
	// An early process on runc brings the gateway up, which then removes the later interface.
	expect := func(t *testing.T, h *host, earlyErr error, got result) {
		if h.usesHostKernel() {
			assert.Equal(t, "1\n1\n", got.stdout, got.stderr)
			return
		}
		assert.ErrorIs(t, earlyErr, errdefs.ErrFailedPrecondition)
		assert.Equal(t, "1\n0\n", got.stdout, got.stderr)
	}
	addInterface := func(t *testing.T, h *host, c *container) {
		path := fmt.Sprintf("/proc/%d/ns/net", c.Pid())
		if !h.usesHostKernel() {
			inet.addVeth(t, path)
			return
		}
		shell(t, "ip link add late type veth peer name eth0 netns "+path)
		eventually(t, "the interface to go", func() bool {
			return strings.Contains(readFile(h.auditLog), "removed the interface eth0")
		})
	}
	for name, program := range map[string]string{"an exec before Start": "true", "a failed exec before Start": "/missing"} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, h *host) {
				c := h.newContainer(newID(), attempts, withProbe(t, "/test/probe"))
				require.NoError(t, c.create(nil))
				early, err := c.addExec("", nil, func(p *specs.Process) { p.Args = []string{program} })
				require.NoError(t, err)
				earlyErr := early.Start(h.ctx)
				addInterface(t, h, c)
				require.NoError(t, c.Start(h.ctx))
				expect(t, h, earlyErr, c.finish())
			})
		})
	}
	t.Run("a member before its pause container", func(t *testing.T) {
		onEachBackendIn(t, "k8s.io", egressProfile("allowlist"), func(t *testing.T, h *host) {
			id := newID()
			pause := h.newContainer(id, "exec sleep 1000", podAnnotations("sandbox", id))
			require.NoError(t, pause.create(nil))
			early := h.newContainer(newID(), "true", inPod(pause))
			require.NoError(t, early.create(nil))
			earlyErr := early.Start(h.ctx)
			addInterface(t, h, pause)
			require.NoError(t, pause.Start(h.ctx))
			expect(t, h, earlyErr, h.run(attempts, inPod(pause), withProbe(t, "/test/probe")))
		})
	})
	t.Run("an interface after Start", func(t *testing.T) {
		onEachBackend(t, egressProfile("allowlist"), func(t *testing.T, h *host) {
			ns, _ := inet.newConnectedNetns(t)
			c := h.startIdle(ns.spec(), withProbe(t, "/test/probe"))
			if !h.usesHostKernel() {
				ns.run("ip tuntap add bulkhead9 mode tap")
			}
			shell(t, "ip link add late type veth peer name eth1 netns "+ns.path)
			t.Cleanup(func() { runCommand(nil, "ip", "link", "delete", "late") })
			eventually(t, "the interface to go", func() bool {
				return strings.Contains(readFile(h.auditLog), "removed the interface eth1")
			})
			assert.Equal(t, "1\n0\n", c.exec(attempts).stdout)
			assert.Equal(t, !h.usesHostKernel(), strings.Contains(ns.run("ip link"), "bulkhead9"),
				"a TAP device that may be a VM's stays")
		})
	})
}
