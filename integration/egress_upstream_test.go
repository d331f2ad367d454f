package integration

import (
	"encoding/base64"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const proxyCredentials = "agent:correct-horse"

// throughProxy returns the settings for an upstream proxy, with a file that holds the credentials.
func throughProxy(t *testing.T, proxy, credentials string) string {
	file := writeFile(t, t.TempDir()+"/proxy-auth", credentials+"\n")
	require.NoError(t, os.Chmod(file, 0o600))
	return fmt.Sprintf("network.proxy = 'http://%s'\nnetwork.proxy_auth_file = %q\n", proxy, file)
}

func TestEgressGoesThroughTheCorporateProxy(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	proxy := (&webProxy{inet: inet, credentials: proxyCredentials}).start(corporateProxy + ":3128")
	profile := allowing("site.test:80", "site.test:443", "echo.test", "rebind.test:80", "*.wild.test:443", listedAddress) +
		throughProxy(t, corporateProxy+":3128", proxyCredentials) + "network.no_proxy = ['*.wild.test']"
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		for _, tc := range []struct{ name, command, asked string }{
			{"HTTPS", curl + "https://site.test/", "CONNECT site.test:443"},
			{"HTTP", curl + "http://site.test/", "CONNECT site.test:80"},
			{"another protocol", "/test/probe tcp echo.test:7", "CONNECT echo.test:7"},
			{"a server that speaks first", talk + "echo.test:25 expect=220", "CONNECT echo.test:25"},
			{"TLS with no SNI", curl + "-k https://" + listedAddress + "/", "CONNECT " + listedAddress + ":443"},
			{"another protocol to an address", "/test/probe tcp " + listedAddress + ":7", "CONNECT " + listedAddress + ":7"},
		} {
			c.subtest(t, tc.name, func(t *testing.T, c *container) {
				c.succeeds(tc.command)
				assert.Equal(t, []string{tc.asked}, proxy.asked.take())
			})
		}
		c.subtest(t, "no_proxy", func(t *testing.T, c *container) {
			c.succeeds(curl + "https://files.wild.test/")
			assert.Empty(t, proxy.asked.take())
		})
		c.subtest(t, "the rules come first", func(t *testing.T, c *container) {
			c.isBlocked(curl + "https://other.test/")
			c.isBlocked("/test/probe tcp site.test:7")
			c.isBlocked("/test/probe tcp " + otherAddress + ":7")
			c.isBlocked(curl + "http://rebind.test/")
			c.isBlocked(talk + corporateProxy + ":3128")
			assert.Empty(t, proxy.asked.take())
		})
		c.subtest(t, "names are still checked", func(t *testing.T, c *container) {
			inet.requested.take()
			c.isBlocked(curl + "--connect-to ::site.test: https://shared.test/")
			c.isBlocked(curl + "-H Host:shared.test http://site.test/")
			assert.Empty(t, inet.requested.take())
			assert.Subset(t, []string{"CONNECT site.test:443", "CONNECT site.test:80"}, proxy.asked.take())
		})
		c.subtest(t, "a closed port refuses the connection", func(t *testing.T, c *container) {
			c.isBlocked(talk + "echo.test:9")
			assert.Equal(t, []string{"CONNECT echo.test:9"}, proxy.asked.take())
		})
		assert.NotContains(t, bulkhead("network", "show", c.ID()).stdout, "correct-horse")
	})
}

func TestEgressWorksOnAHostWhoseOnlyWayOutIsAStrictProxy(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	proxy := (&webProxy{inet: inet, credentials: proxyCredentials, refusesPort80: true}).start(corporateProxy + ":3128")
	defer writeFile(t, "/etc/resolv.conf", readFile("/etc/resolv.conf"))
	writeFile(t, "/etc/resolv.conf", "nameserver "+insideResolver+"\n")
	profile := "waive = ['mount.protected']\nnetwork.egress = 'allowlist'\nnetwork.allow = ['site.test']\n" +
		throughProxy(t, "proxy.corp.test:3128", proxyCredentials)
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		assert.Equal(t, "served\n", c.succeeds(fetchPage+"https://site.test/"))
		assert.Equal(t, "served\nserved\n", c.succeeds(fetchPage+"http://site.test/?first http://site.test/?second"))
		c.isBlocked(curl + "http://site.test/?first --next -sSf -o /dev/null -H Host:shared.test http://site.test/")
		c.isBlocked(curl + "https://other.test/")
		assert.Equal(t, []string{
			"CONNECT site.test:443", "CONNECT site.test:80", "GET http://site.test/?first", "GET http://site.test/?second",
		}, proxy.asked.take())
	})
}

func TestEgressRecordsAWrongProxyPasswordWithoutShowingIt(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	(&webProxy{inet: inet, credentials: proxyCredentials}).start(corporateProxy + ":3128")
	const password = "battery-staple"
	profile := allowing("site.test") + throughProxy(t, corporateProxy+":3128", "agent:"+password)
	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := inet.startSandbox(h)
		secure := c.isBlocked(curl + "-v https://site.test/")
		plain := c.isBlocked(curl + "-v http://site.test/")
		assert.Empty(t, inet.requested.take(), "nothing goes round the proxy")
		assert.Contains(t, c.awaitEgressRecord("failed", "site.test").Detail, "407")

		for place, text := range map[string]string{
			"the audit log":         readFile(h.auditLog),
			"containerd's log":      readFile(h.log()),
			"the workload's output": secure.stderr + plain.stderr,
			"network show":          bulkhead("network", "show", c.ID()).stdout,
		} {
			assert.NotContains(t, text, password, place)
			assert.NotContains(t, text, base64.StdEncoding.EncodeToString([]byte("agent:"+password)), place)
		}
	})
}
