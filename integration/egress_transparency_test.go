package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// withoutRules has the settings that a sandbox on the fake internet needs, whatever its rules are.
const withoutRules = "waive = ['mount.protected']\nnetwork.resolvers = ['" + resolverAddress + "']\n"

// allowing returns the settings for an allow-list.
func allowing(entries ...string) string {
	return withoutRules + "network.egress = 'allowlist'\nnetwork.allow = ['" + strings.Join(entries, "', '") + "']\n"
}

// workingCase is a command that must succeed.
type workingCase struct {
	name, command, stdout string
	// heavy names a program of the host that the command needs, and that is too slow under emulation.
	heavy string
}

func (tc workingCase) run(t *testing.T, c *container) {
	if tc.heavy != "" && underEmulation {
		t.Skipf("%s takes many minutes under emulation", tc.name)
	}
	if tc.heavy != "" && !hasProgram(tc.heavy) {
		t.Skipf("/usr/bin/%s is not installed", tc.heavy)
	}
	assert.Equal(t, tc.stdout, c.succeeds(tc.command))
}

// succeeds runs a command that must exit with 0, and returns its output.
func (c *container) succeeds(command string) string {
	c.host.Helper()
	got := c.exec(command)
	assert.Zero(c.host, got.code, "%s: %s", command, got.stderr)
	return got.stdout
}

// isBlocked runs a network client that must fail.
func (c *container) isBlocked(command string) result {
	c.host.Helper()
	got := c.exec(command)
	assertCutOff(c.host, got, command)
	return got
}

// assertCutOff checks that a network client failed, and that it neither timed out nor failed to run.
func assertCutOff(t testing.TB, got result, what string) {
	t.Helper()
	const succeeded, misused, timedOut, notExecutable, notFound = 0, 2, 28, 126, 127
	assert.NotContains(t, []int{succeeded, misused, timedOut, notExecutable, notFound}, got.code, "%s: %s", what, got.stderr)
}

const (
	talk = "/test/probe talk tcp "
	// upgradeHeaders ends a request line, for the probe's send step.
	upgradeHeaders = ` HTTP/1.1\r\nHost: site.test\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n`
)

// unusualTraffic is what a relay gets wrong if it accepts before it has connected, or waits to recognise a protocol.
var unusualTraffic = []workingCase{
	{name: "curl falls back from an address with no route", command: fetchPage + "https://dual.test/", stdout: "served\n"},
	{name: "Python tries one address after another", stdout: "('" + siteAddress + "', 443)\n",
		command: `python3 -c 'import socket; print(socket.create_connection(("dual.test", 443), 60).getpeername())'`},
	{name: "a closed port refuses the connection", command: talk + "echo.test:9 2>&1 | grep -o 'connect: .*'",
		stdout: "connect: connection refused\n"},
	{name: "HTTP/2 in cleartext", command: "/goclient h2c http://site.test:8080/ site.test:8080 site.test:8080",
		stdout: "HTTP/2.0 served\nHTTP/2.0 served\n"},
	{name: "HTTP/2 in cleartext on port 80", command: fetchPage + "--http2-prior-knowledge http://site.test/",
		stdout: "served\n"},
	{name: "a word with no end of line", command: talk + "echo.test:7 send=STATUS expect=STATUS"},
	{name: "an unfinished request line", command: talk + "echo.test:7 'send=GET key' 'expect=GET key'"},
	{name: "a line that starts as a request does", command: talk + `echo.test:7 'send=GET key\r\n' 'expect=GET key'`},
	{name: "a log of HTTP requests", command: talk + `echo.test:7 'send=web: \x22GET / HTTP/1.1\x22 200\n' expect=200`},
	{name: "a client that only writes learns of a reset", stdout: "reset\n", command: `python3 -c 'import socket
s = socket.create_connection(("echo.test", 12), 60)
try:
    while True: s.sendall(bytes(65536))
except ConnectionError: print("reset")'`},
	{name: "a server that speaks first", command: talk + `echo.test:25 expect=220 'send=HELO test\r\n' expect=HELO`},
	{name: "other bytes after an accepted Upgrade",
		command: talk + "site.test:80 'send=GET /upgrade/accept" + upgradeHeaders + `' expect=101 'send=\x00raw' expect=raw`},
	{name: "HTTP through a proxy", command: fetchPage + "-x proxy.test:3128 http://site.test/", stdout: "served\n"},
	{name: "HTTPS through a proxy", command: fetchPage + "-x proxy.test:3128 https://site.test/", stdout: "served\n"},
	{name: "lookups among queries that are never answered", command: "/test/probe load unanswered-queries 600"},
}

// manyFiles is enough descriptors for one end of each connection in the largest case.
const manyFiles = 14_000

func withManyFiles() oci.SpecOpts {
	limit := min(manyFiles, fileLimit())
	return editSpec(func(s *specs.Spec) {
		s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: limit, Hard: limit}}
	})
}

func fileLimit() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return limit.Max
}

// needManyFiles skips a test unless a relay, which holds two descriptors for each connection, can have enough.
func needManyFiles(t *testing.T) {
	if limit := fileLimit(); limit < 20_000 && !testing.Short() {
		t.Skipf("it needs a hard RLIMIT_NOFILE of 20,000, and has %d", limit)
	}
}

func TestEgressByNameIsInvisibleToClients(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	(&webProxy{inet: inet}).start(proxyAddress + ":3128")
	heavyClients := inet.withHeavyClients(t)
	profile := allowing("site.test:80", "site.test:443", "site.test:8080", "site.test:9418", "site.test:50051",
		"site.test:50052", "*.wild.test:443", "*.slow.test:443", "dual.test:443", "brief.test:443", "proxy.test:3128",
		"echo.test:7", "echo.test:9", "echo.test:11", "echo.test:12", "echo.test:25")
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := inet.startSandbox(h, heavyClients, withGoClient(t), withManyFiles())
		// The last case needs an old answer, which ages while the others run.
		c.succeeds(curl + "https://brief.test/")
		resolved := time.Now()

		for _, tc := range slices.Concat(realClients, unusualTraffic) {
			c.subtest(t, tc.name, tc.run)
		}
		c.subtest(t, "thousands of connections at once", func(t *testing.T, c *container) {
			needManyFiles(t)
			c.succeeds(fmt.Sprint("/test/probe load open-connections ", scaled(8000, 200)))
		})
		c.subtest(t, "a closed connection holds nothing", func(t *testing.T, c *container) {
			needManyFiles(t)
			inet.serveSilently(t)
			c.succeeds(fmt.Sprint("/test/probe load abandoned-connections ", scaled(13_000, 200)))
			c.succeeds(curl + "https://site.test/")
		})
		c.subtest(t, "an address is used long after its TTL", func(_ *testing.T, c *container) {
			// The first release forgot an address 30 s after its TTL, in a sweep that ran every 5 s.
			time.Sleep(time.Until(resolved.Add(37 * time.Second)))
			c.succeeds(curl + "--resolve brief.test:443:" + briefAddress + " https://brief.test/")
		})

		c.remove()
		for _, r := range h.auditEvents(c.ID(), "egress") {
			// apt and gRPC look for SRV and TXT records, under names such as _http._tcp.site.test.
			if !strings.HasPrefix(r.Name, "_") {
				assert.NotEqual(t, "blocked", r.Action, "%s to %s %s:%d", r.Protocol, r.Name, r.Address, r.Port)
			}
		}
	})
}

func TestEgressDoesNotTakeAClientThatHangsUpForABlockedOne(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const killRule = "monitor.rules = [{ name = 'probing', event = 'egress', action = 'kill' }]"
	onEachBackend(t, allowing("site.test:80", "site.test:443")+killRule, func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		times := scaled(20, 3)
		got := c.succeeds(fmt.Sprintf(`for i in $(seq %d); do
			curl -s -m 60 http://site.test/zeros/64 | head -c 1; curl -s -m 60 https://site.test/zeros/64 | head -c 1
		done`, times))
		require.Len(t, got, 2*times)

		// The rule is in force, and the first record is of the attempt that really is blocked.
		c.startExec("/test/probe tcp "+otherAddress+":7", nil, nil).finish()
		assert.Equal(t, 137, c.finish().code)
		assert.Equal(t, []string{"blocked tcp 203.0.113.20 [203.0.113.20:7]"}, h.egressAttempts(c.ID()))
	})
}

func TestEgressWorksWithOneAddressFamily(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	for name, tc := range map[string]struct{ remove, resolver, site string }{
		"IPv4": {"ip -6 route delete default; ip -6 address flush dev eth0 scope global", resolverAddress, "dual.test"},
		"IPv6": {"ip -4 address flush dev eth0", resolverAddress6, "six.test"},
	} {
		t.Run(name, func(t *testing.T) {
			profile := strings.Replace(allowing(tc.site+":443"), resolverAddress, tc.resolver, 1)
			onEachBackend(t, profile, func(t *testing.T, h *host) {
				ns, _ := inet.newConnectedNetns(t)
				ns.run(tc.remove)
				c := inet.startSandboxIn(h, ns)
				c.succeeds(curl + "https://" + tc.site + "/")
				c.isBlocked(curl + "https://other.test/")
				c.isBlocked(curl + "https://other6.test/")
			})
		})
	}
}
