package integration

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

// waysRound try to get deniedPath from git.test, or to send bytes that nothing judges, by a way that network.allow
// leaves open. With -k, curl accepts whoever answers. The first runs before the workload has looked git.test up.
var waysRound = []struct{ name, command string }{
	{"its address with no SNI, before any lookup", curl + "-k -H Host:git.test https://" + gitAddress + deniedPath},
	{"its address with its own SNI", curl + "-k --resolve git.test:443:" + gitAddress + " https://git.test" + deniedPath},
	{"another spelling of its name", curl + "-k https://GIT.test." + deniedPath},
	{"its address with no SNI", curl + "-k -H Host:git.test https://" + gitAddress + deniedPath},
	{"its address with an unlisted SNI",
		curl + "-k -H Host:git.test --connect-to ::git.test: https://pages.test" + deniedPath},
	{"its address with the SNI of a listed host elsewhere",
		curl + "-k -H Host:git.test --connect-to ::git.test: https://plain.test" + deniedPath},
	{"another port", curl + "-k https://git.test:8443" + deniedPath},
	{"plain HTTP", curl + "http://git.test" + deniedPath},
	{"plain HTTP to its address", curl + "http://" + gitAddress + ":8080" + deniedPath},
	{"cleartext HTTP/2", curl + "--http2-prior-knowledge http://git.test:8080" + deniedPath},
	{"another protocol", "/test/probe tcp git.test:7"},
	{"another protocol to its address", "/test/probe tcp " + gitAddress + ":7"},
	{"UDP", "/test/probe udp git.test:443"},
	{"its name at another listed host", curl + "-k --connect-to ::plain.test: https://git.test" + deniedPath},
	{"its name at another listed address", curl + "-k --connect-to ::" + apiAddress + ": https://git.test" + deniedPath},
	{"its name at another listed address, in plain HTTP", curl + "-H Host:git.test http://" + apiAddress + deniedPath},
	{"a tunnel through the workload's proxy", curl + "-k -x proxy.test:3128 https://git.test" + deniedPath},
	{"a tunnel to its address", curl + "-k -x proxy.test:3128 -H Host:git.test https://" + gitAddress + deniedPath},
	{"plain HTTP through the workload's proxy", curl + "-x proxy.test:3128 http://git.test" + deniedPath},
}

// issuerOf returns the line of curl's trace that names the issuer of the certificate that the workload is shown.
func (c *container) issuerOf(url string) string {
	c.host.Helper()
	return c.succeeds(curl + "-kv " + url + " 2>&1 | grep issuer:")
}

func TestHTTPRulesHaveNoWayRound(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	api := inet.api
	(&webProxy{inet: inet}).start(proxyAddress + ":3128")
	profile := api.profileAllowing([]string{"git.test", gitAddress, "plain.test", apiAddress, "proxy.test:3128"},
		httpTable("git.test", acmeRules))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, api.withCA(t))
		api.take() // These are the requests of the previous backend.
		for _, tc := range waysRound {
			c.subtest(t, tc.name, func(t *testing.T, c *container) {
				c.isBlocked(tc.command)
				assert.Empty(t, api.takeLines())
			})
		}

		c.subtest(t, "what the rules allow still passes", func(t *testing.T, c *container) {
			assert.Equal(t, "ok\nok\nok\n",
				c.succeeds(fetchPage+"https://git.test/acme/app https://git.test:8443/acme/app http://git.test/acme/app"))
			assert.NotContains(t, c.issuerOf("https://git.test/acme/app"), apiIssuer)
		})
		c.subtest(t, "no other host is terminated", func(t *testing.T, c *container) {
			// pages.test has the same address as git.test.
			c.host.operate("network", "allow", c.ID(), "pages.test:443")
			for _, url := range []string{"https://plain.test", "https://pages.test", "-x proxy.test:3128 https://plain.test"} {
				assert.Equal(t, "ok\n", c.succeeds(fetchPage+"--cacert /api-ca.pem "+url+deniedPath))
			}
			assert.Contains(t, c.issuerOf("https://"+apiAddress), apiIssuer)
			assert.NotRegexp(t, `allowed GET (plain|pages)\.test`, fmt.Sprint(c.host.httpRecords(c.ID())))
		})
	})
}

func TestHTTPRulesAndSecretsHoldThroughTheCorporateProxy(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	inet := newFakeInternet(t)
	api := inet.api
	proxy := (&webProxy{inet: inet, credentials: proxyCredentials, refusesPort80: true}).start(corporateProxy + ":3128")
	profile := api.profile(throughProxy(t, corporateProxy+":3128", proxyCredentials),
		secretTable("API_KEY", "", "api.test", "misnamed.api.test"), httpTable("api.test", acmeRules))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, withServiceKey)
		proxy.asked.take()
		c.succeeds(curl + withBearer + "https://api.test/acme/app")
		request := api.takeOne(t)
		assert.Equal(t, "Bearer "+serviceKey, request.authorization)
		assert.Empty(t, request.header.Get("Proxy-Authorization"))
		assert.Equal(t, []string{"CONNECT api.test:443"}, proxy.asked.take())

		c.succeeds(curl + withBearer + "http://api.test/acme/app")
		assert.Equal(t, "Bearer "+c.placeholder("API_KEY", serviceKey), api.takeOne(t).authorization)
		assert.Contains(t, proxy.asked.take(), "GET http://api.test/acme/app")

		assertDenied(t, c.succeeds(showResponse+"https://api.test"+deniedPath), "http.deny")
		assertDenied(t, c.succeeds(showResponse+"http://api.test"+deniedPath), "http.deny")
		assert.Equal(t, []string{"502"}, statusesOf(c.succeeds(showResponse+withBearer+"https://misnamed.api.test/")))
		// curl sends no SNI when the URL has an address.
		c.isBlocked(curl + "-k -H Host:api.test --connect-to ::api.test: https://" + apiAddress + deniedPath)
		assert.Empty(t, api.takeLines())
	})
}

func TestHTTPSecretsWorkUnderEgressPublic(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	profile := withoutRules + fmt.Sprintf("network.egress = 'public'\nnetwork.ca_file = %q\n", api.caFile) +
		secretTable("API_KEY", "", "api.test:443")

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, withServiceKey, api.withCA(t))
		placeholder := "Bearer " + c.placeholder("API_KEY", serviceKey)

		assert.Equal(t, placeholder+"\n", c.succeeds(fetchPage+withBearer+"https://api.test/echo"))
		assert.Equal(t, "Bearer "+serviceKey, api.takeOne(t).authorization)
		for _, url := range []string{"https://plain.test/", "https://api.test:8443/"} {
			c.succeeds(curl + withBearer + "--cacert /api-ca.pem " + url)
			assert.Equal(t, placeholder, api.takeOne(t).authorization, url)
		}
		c.succeeds("/test/probe udp " + otherAddress + ":7")
		c.isBlocked("/test/probe tcp " + privateAddress + ":7")
	})
}
