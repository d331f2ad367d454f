package integration

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEgressDenyWinsOverEverythingElse(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	t.Run("a wildcard, a preset and a range", func(t *testing.T) {
		profile := allowing("*.wild.test:443", "203.0.113.16/28:7") + `network.presets = ['python']
network.deny = ['secret.wild.test', 'files.pythonhosted.org', '` + otherAddress + "']"
		onEachBackend(t, profile, func(t *testing.T, h *host) {
			c := inet.startSandbox(h)
			c.succeeds(curl + "https://files.wild.test/")
			c.succeeds(curl + "https://pypi.org/")
			c.succeeds("/test/probe tcp " + listedAddress + ":7")
			c.isBlocked(curl + "https://secret.wild.test/")
			c.isBlocked(curl + "--connect-to ::files.wild.test: https://secret.wild.test/")
			c.isBlocked(curl + "https://files.pythonhosted.org/")
			c.isBlocked(curl + "https://site.test/")
			c.isBlocked("/test/probe tcp " + otherAddress + ":7")
			assert.Equal(t, []string{"files.wild.test", "pypi.org"}, inet.requested.take())
			assert.Empty(t, c.awaitEgressRecord("blocked", "secret.wild.test").Allow, "no entry can allow a denied name")
		})
	})
	t.Run("the mode public", func(t *testing.T) {
		profile := withoutRules + "network.egress = 'public'\nnetwork.deny = ['" + otherAddress + "', 'echo.test']"
		onEachBackend(t, profile, func(_ *testing.T, h *host) {
			c := inet.startSandbox(h)
			c.succeeds(curl + "https://site.test/")
			c.isBlocked("/test/probe tcp " + otherAddress + ":7")
			c.isBlocked("/test/probe udp " + otherAddress + ":7")
			c.isBlocked(curl + "https://other.test/") // It resolves to the denied address.
			c.isBlocked("/test/probe tcp echo.test:7")
		})
	})
}

func TestEgressAllowsAPrivateServiceByNameButNeverTheHost(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const profile = `waive = ['mount.protected']
network.egress = 'allowlist'
network.allow = ['cache:5432']
network.allow_private = ['db:5432', 'far:5432', 'host:7', 'neighbour:7']`
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		// Compose gives each service's name to Docker's embedded resolver.
		ns, address := inet.newConnectedNetns(t)
		db := inet.addNeighbour(t, address)
		dockerResolver := &fakeInternet{t: t}
		inNetns(t, ns.path, func() {
			dockerResolver.serveDNS("127.0.0.11", []string{
				"db. A " + db, "far. A " + privateAddress, "cache. A " + listedPrivate,
				"host. A " + hostAddress, "neighbour. A " + linkLocal,
			})
		})
		c := h.startIdle(ns.spec(), inet.withNetworkTools(t, "nameserver 127.0.0.11\noptions ndots:0\n"))

		c.isBlocked("/test/probe tcp " + db + ":5432") // No allowed name has led there yet.
		c.succeeds("/test/probe tcp db:5432")
		c.isBlocked("/test/probe tcp db:7")

		// A workload in the resolver's own network stack could forge an answer that leads to another subnet.
		if h.usesHostKernel() {
			c.isBlocked("/test/probe tcp far:5432")
			assert.Contains(t, c.awaitEgressRecord("failed", "far").Detail, "network.resolvers")
		} else {
			c.succeeds("/test/probe tcp far:5432")
		}

		c.isBlocked("/test/probe tcp cache:5432")
		record := c.awaitEgressRecord("blocked", "cache")
		assert.Equal(t, []string{"cache:5432"}, record.AllowPrivate)
		assert.Empty(t, record.Allow)

		for _, name := range []string{"host", "neighbour"} {
			c.isBlocked("/test/probe tcp " + name + ":7")
			record := c.awaitEgressRecord("blocked", name)
			assert.Empty(t, append(record.Allow, record.AllowPrivate...), "nothing is suggested for %s", name)
		}
	})
}

func TestEgressLearnsTheListThatACodingAgentNeeds(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	const work = `set -e
		git clone -q https://site.test/git/repo /tmp/repo
		curl -sSf -m 60 https://files.wild.test/ http://other.test/ https://alias.test/
		/test/probe udp echo.test:7
		/test/probe tcp ` + listedAddress + `:7
		/test/probe dns ` + resolverAddress + `:53 brief.test`
	want := result{stdout: "served\nserved\nserved\n[" + briefAddress + "]\n"}
	onBackends(t, func(t *testing.T, backend string) {
		// The trait's floor is an allow-list, and an isolation level that runc lacks.
		agent := withoutRules + "rootfs = 'ephemeral'\ntraits = ['generated-code']\n"
		if backend == "runc" {
			agent = withoutRules + "network.egress = 'allowlist'\n"
		}
		h := newHost(t, sharedDaemon(t), "default").withProfile(backend, agent+"network.learn = true")
		learner := inet.startSandbox(h)
		require.Equal(t, want, learner.exec(work))
		learner.remove()

		var learned struct{ Allow []string }
		listed := bulkhead("audit", "--file", h.auditLog, "--allow-list", "--json")
		require.NoError(t, json.Unmarshal([]byte(listed.stdout), &learned), listed.stderr)
		assert.ElementsMatch(t, []string{
			"site.test:443", "files.wild.test:443", "other.test:80", "alias.test:443", "echo.test:7",
			listedAddress + ":7", "brief.test:53",
		}, learned.Allow)

		list := bulkhead("audit", "--file", h.auditLog, "--allow-list").stdout
		enforced := inet.startSandbox(h.withProfile(backend, agent+list))
		assert.Equal(t, want, enforced.exec(work))
		enforced.isBlocked(curl + "https://other.test/")
		enforced.isBlocked(curl + "https://brief.test/")

		// Learning opens public addresses alone.
		inet.startSandbox(h.withProfile(backend, agent+"network.learn = true")).
			isBlocked("/test/probe tcp " + privateAddress + ":7")
	})
}
