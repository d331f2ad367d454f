package integration

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// operate runs a bulkhead command that must succeed, and returns its output.
func (h *host) operate(args ...string) string {
	h.Helper()
	got := bulkhead(args...)
	require.Zero(h, got.code, "%v: %s%s", args, got.stdout, got.stderr)
	return got.stdout
}

// suggestedCommand waits until `network show` prints the command that allows a destination, and returns that command.
func (c *container) suggestedCommand(destination string) (command string) {
	c.host.Helper()
	pattern := regexp.MustCompile(`bulkhead network allow .*` + regexp.QuoteMeta(destination) + `.*`)
	eventually(c.host, "a command that allows "+destination, func() bool {
		command = pattern.FindString(c.host.operate("network", "show", c.ID()))
		return command != ""
	})
	return command
}

// isStale returns what `ps` says of the container's policy.
func (c *container) isStale() bool {
	c.host.Helper()
	var rows []struct{ Stale bool }
	require.NoError(c.host, json.Unmarshal([]byte(c.host.operate("ps", "--json")), &rows))
	require.Len(c.host, rows, 1)
	return rows[0].Stale
}

// startClient starts a network client, and waits until it has printed a text.
func (c *container) startClient(command, text string) *process {
	c.host.Helper()
	p := c.startExec(command, nil, nil)
	p.awaitOutput(text)
	return p
}

// startDownload starts a download that never ends by itself.
func (c *container) startDownload(site string) *process {
	c.host.Helper()
	return c.startClient("exec curl -sSfN -m 100 "+site+"/endless", "more")
}

// startIdleConnection connects to an echo server, and then only waits for the connection to end.
func (c *container) startIdleConnection(target string) *process {
	c.host.Helper()
	return c.startClient(talk+target+" send=one expect=one print=ready expect=never", "ready")
}

// startConversation connects to an echo server. The function that it returns uses the same socket once more.
func (c *container) startConversation(network, target string) (resume func() result) {
	c.host.Helper()
	signal := "/tmp/" + newID()
	p := c.startClient(fmt.Sprintf("/test/probe talk %s %s send=one expect=one print=ready await=%s send=two expect=two",
		network, target, signal), "ready")
	return func() result {
		c.succeeds("touch " + signal)
		return p.finish()
	}
}

// assertGoesOn checks that a download still gets new data, and then ends it.
func assertGoesOn(t *testing.T, download *process) {
	t.Helper()
	// This is more than can have been on its way.
	enough := len(download.stdout.String()) + 25*len("more\n")
	eventually(t, "the download to go on", func() bool {
		require.Empty(t, download.stderr.String())
		return len(download.stdout.String()) > enough
	})
	download.signal(syscall.SIGKILL)
	assert.Equal(t, 137, download.finish().code)
}

func TestEgressLetsABlockedAgentGoOnAfterOneCommand(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onEachBackend(t, allowing("site.test:443", "rebind.test:7"), func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		for _, tc := range []struct{ name, destination, work string }{
			{"a name", "other.test:443", curl + "https://other.test/"},
			{"an address", listedAddress + ":7", "/test/probe udp " + listedAddress + ":7"},
			{"a private name", "rebind.test:7", "/test/probe tcp rebind.test:7"},
		} {
			c.subtest(t, tc.name, func(t *testing.T, c *container) {
				agent := c.startClient("until "+tc.work+"; do echo blocked; sleep 0.2; done", "blocked")
				assert.Equal(t, 1, bulkhead("network", "check", c.ID(), tc.destination).code)

				shell(t, c.suggestedCommand(tc.destination))

				assert.Zero(t, agent.finish().code)
				assert.Contains(t, c.host.operate("network", "check", c.ID(), tc.destination), tc.destination)
			})
		}
		c.subtest(t, "nothing else is opened", func(_ *testing.T, c *container) {
			c.isBlocked(curl + "http://other.test/")
			c.isBlocked(curl + "--connect-to ::other.test: https://shared.test/")
			c.isBlocked(curl + "http://rebind.test/")
		})
		c.subtest(t, "for a while", func(t *testing.T, c *container) {
			c.host.operate("network", "allow", c.ID(), "files.wild.test:443", "--for", fmt.Sprint(scaled(3, 60), "s"))
			download := c.startDownload("https://files.wild.test")
			assertCutOff(t, download.finish(), "a download that outlasts the grant")
			c.isBlocked(curl + "https://files.wild.test/")
		})
	})
}

func TestEgressRevokingEndsOpenConnectionsThereAndNoOthers(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	profile := allowing("site.test", "shared.test", "echo.test", listedAddress, otherAddress)
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		// shared.test has the same address as site.test.
		keptDownload := c.startDownload("https://shared.test")
		kept := map[string]func() result{
			"TCP to a name":     c.startConversation("tcp", "echo.test:7"),
			"UDP to a name":     c.startConversation("udp", "echo.test:7"),
			"TCP to an address": c.startConversation("tcp", otherAddress+":7"),
		}

		for rule, tc := range map[string]struct{ server, site string }{
			"a name":     {"site.test", "https://site.test"},
			"an address": {listedAddress, "http://" + listedAddress},
		} {
			c.subtest(t, rule, func(t *testing.T, c *container) {
				download := c.startDownload(tc.site)
				idle := c.startIdleConnection(tc.server + ":7")
				resumeDatagrams := c.startConversation("udp", tc.server+":7")

				c.host.operate("network", "revoke", c.ID(), tc.server)

				assertCutOff(t, resumeDatagrams(), "a UDP flow")
				assertCutOff(t, download.finish(), "a download")
				assertCutOff(t, idle.finish(), "an idle connection")
				c.isBlocked(curl + tc.site)
			})
		}

		assertGoesOn(t, keptDownload)
		for name, resume := range kept {
			assert.Equal(t, result{stdout: "ready\n"}, resume(), name)
		}
	})
}

func TestEgressChangesOutliveARestartOfContainerdAndAReload(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onBackends(t, func(t *testing.T, backend string) {
		h := newHost(t, ownDaemon(t, &daemon{program: "containerd"}), "default").
			withProfile(backend, allowing("site.test:443", "echo.test:7"))
		c := inet.startSandbox(h)
		h.operate("network", "allow", c.ID(), "other.test:443")
		h.operate("network", "allow", "--private", c.ID(), "rebind.test:7")
		h.operate("network", "revoke", c.ID(), "echo.test:7")
		changesHold := func() {
			c.succeeds(curl + "https://other.test/")
			c.succeeds("/test/probe tcp rebind.test:7")
			c.isBlocked("/test/probe tcp echo.test:7")
		}

		h.stop(syscall.SIGKILL)
		h.start(t)
		c.reconnect()
		changesHold()

		h.editPolicy("'site.test:443'", "'alias.test:443'")
		h.operate("policy", "reload")
		c.succeeds(curl + "https://alias.test/")
		changesHold()
	})
}

func TestEgressReloadAppliesEditsButNeverLoosensTheMode(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onEachBackend(t, allowing("site.test:443", "files.wild.test:443"), func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		kept := c.startDownload("https://site.test")
		removed := c.startDownload("https://files.wild.test")
		assert.False(t, c.isStale())

		// An edit alone changes no sandbox. It shows in ps, and in a check of the profile.
		h.editPolicy("files.wild.test", "alias.test")
		assert.True(t, c.isStale())
		c.isBlocked(curl + "https://alias.test/")
		checkProfile := func(url string) int {
			return bulkhead("network", "check", "--policy", h.policy, "--profile", "test", url).code
		}
		assert.Equal(t, 0, checkProfile("https://alias.test/"))
		assert.Equal(t, 1, checkProfile("http://alias.test/"))
		assert.Equal(t, 1, bulkhead("network", "check", c.ID(), "https://alias.test/").code)
		assert.Equal(t, 2, bulkhead("network", "check", "no-such-sandbox", "https://alias.test/").code)

		h.operate("policy", "reload", c.ID())
		assert.False(t, c.isStale())
		c.succeeds(curl + "https://alias.test/")
		assertCutOff(t, removed.finish(), "a download from a name that was removed")

		// A reload says what it could not apply.
		const mode = "network.egress = 'allowlist'"
		for word, looser := range map[string]string{
			"public": "network.egress = 'public'",
			"learn":  mode + "\nnetwork.learn = true",
		} {
			h.editPolicy(mode, looser)
			got := bulkhead("policy", "reload", c.ID())
			assert.Contains(t, got.stdout+got.stderr, word)
			c.isBlocked(curl + "https://other.test/")
			c.isBlocked("/test/probe tcp " + otherAddress + ":7")
			h.editPolicy(looser, mode)
		}
		assertGoesOn(t, kept)
	})
}

func TestEgressOfAPodIsChangedByAMembersIDAndAudited(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	onEachBackendIn(t, "k8s.io", allowing("site.test:80"), func(t *testing.T, h *host) {
		ns, _ := inet.newConnectedNetns(t)
		pause := h.startPod(ns.spec())
		app := h.startIdle(inPod(pause))
		sidecar := h.startIdle(inPod(pause))
		const fetch = "wget -qO- http://other.test/"

		h.operate("network", "allow", app.ID(), "other.test:80")
		assert.Equal(t, "served\n", sidecar.succeeds(fetch))
		assert.Contains(t, h.operate("network", "show", pause.ID()), "other.test:80")
		h.operate("network", "revoke", pause.ID(), "other.test:80")
		audited := strings.Count(readFile(h.auditLog), "other.test:80")
		assert.GreaterOrEqual(t, audited, 2, "each change is audited")
		app.isBlocked(fetch)
	})
}
