package integration

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/textproto"
	"regexp"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	// showResponse prints a response with its headers, whatever its status.
	showResponse = "curl -sSi -m 60 --path-as-is "
	// withBearer is curl's flag for the key in API_KEY.
	withBearer = `-H "Authorization: Bearer $API_KEY" `
	// rawTLS sends its stdin to the server that follows, and prints the answer until that server closes.
	rawTLS = "timeout 100 openssl s_client -quiet -verify_quiet -verify_return_error -connect "

	// acmeRules allow most of /acme, and deny deniedPath.
	acmeRules  = `allow = ["GET /acme/**", "POST /acme/upload"]` + "\n" + `deny = ["* /acme/payroll/**"]`
	deniedPath = "/acme/payroll/2026"
)

// httpVersions are curl's flags for the two protocols that the proxy serves over TLS.
var httpVersions = []string{"--http1.1 ", "--http2 "}

var withServiceKey = oci.WithEnv([]string{"API_KEY=" + serviceKey})

// statusesOf returns the status of each response in a client's output.
func statusesOf(output string) (statuses []string) {
	for _, match := range regexp.MustCompile(`HTTP/[0-9.]+ (\d{3}) `).FindAllStringSubmatch(output, -1) {
		statuses = append(statuses, match[1])
	}
	return statuses
}

// assertDenied checks that curl printed one response, which is bulkhead's 403 and mentions a text.
func assertDenied(t *testing.T, output, text string) {
	t.Helper()
	assert.Equal(t, []string{"403"}, statusesOf(output), output)
	head, body, _ := strings.Cut(output, "\r\n\r\n")
	assert.Contains(t, strings.ToLower(head), "proxy-status: bulkhead; error=http_request_denied")
	assert.Contains(t, body, text)
}

// takeOne returns the only request since the last call.
func (api *apiServers) takeOne(t *testing.T) apiRequest {
	t.Helper()
	requests := api.take()
	require.Len(t, requests, 1)
	return requests[0]
}

// apiCase is a part of a test that shares its sandbox with the others.
type apiCase struct {
	name string
	run  func(t *testing.T, api *apiServers, c *container)
}

// runCases runs each case as a subtest, which sees only the requests that it caused.
func (api *apiServers) runCases(t *testing.T, c *container, cases []apiCase) {
	for _, tc := range cases {
		c.subtest(t, tc.name, func(t *testing.T, c *container) {
			api.take()
			tc.run(t, api, c)
		})
	}
}

func TestHTTPRulesJudgeWhatTheServerWouldRead(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	heads := api.serveRawHeads("9443")
	profile := api.profile(httpTable("api.test", acmeRules), httpTable("mcp.test:443", `mcp_tools = ["get_issue"]`))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		api.runCases(t, api.startSandbox(h), []apiCase{
			{"an allowed request arrives as it was sent", testAllowedRequest},
			{"a denial names its rule", testDenial},
			{"spellings of a denied path", testSpellings},
			{"a false Host", testFalseHost},
			{"request smuggling", testSmuggling},
			{"a request with two lengths", func(t *testing.T, _ *apiServers, c *container) { testTwoLengths(t, c, heads) }},
			{"MCP bodies", testMCPBodies},
			{"the command line", testHTTPCommands},
		})
	})
}

func testAllowedRequest(t *testing.T, api *apiServers, c *container) {
	const target = "/acme/a%20b/%7Ec;d?q=/acme/payroll/../x;y&z=%2f"
	for i, proto := range []string{"HTTP/1.1", "HTTP/2.0"} {
		assert.Equal(t, "ok\n", c.succeeds(fetchPage+httpVersions[i]+"'https://api.test"+target+"'"))
		request := api.takeOne(t)
		assert.Equal(t, "GET api.test"+target, request.String())
		assert.Equal(t, proto, request.proto)
	}
	record := c.awaitHTTPRecord("allowed GET api.test/acme/a")
	assert.Equal(t, "http.allow GET /acme/**", record.Rule)
	assert.Equal(t, 443, record.Port)
	assert.NotContains(t, record.raw, "payroll", "a record has no query")
}

func testDenial(t *testing.T, api *apiServers, c *container) {
	for _, version := range httpVersions {
		assertDenied(t, c.succeeds(showResponse+version+"https://api.test"+deniedPath), "* /acme/payroll/**")
		assertDenied(t, c.succeeds(showResponse+version+"-X DELETE https://api.test/acme/app"), "http.allow")
		// curl 7.88 shows no response if its HTTP/2 stream is reset while it is still sending.
		upload := "head -c 300000 /dev/zero | " + showResponse + version + "--data-binary @- https://api.test/acme/app"
		assertDenied(t, c.succeeds(upload), "http.allow")
	}
	assert.Empty(t, api.take())
	assert.Equal(t, "http.deny * /acme/payroll/**", c.awaitHTTPRecord("blocked GET api.test"+deniedPath+" 403").Rule)
}

// deniedSpellings has one path of each kind that some server reads as deniedPath.
var deniedSpellings = []string{
	"/acme/app/../payroll/2026",
	"/acme/./payroll/2026",
	"/acme/app/%2e%2E/payroll/2026",
	"/acme/app/..;/payroll/2026",
	"/acme/%70ayroll/2026",
	"/acme/%2570ayroll/2026",
	"/acme/payroll%2F2026",
	"/acme//payroll/2026",
	"/acme/payroll%5C2026",
	"/acme/payroll;v=1/2026",
	"/acme/PayRoll/2026",
	"/acme/payroll%00/2026",
	"/acme/%EF%BD%90ayroll/2026",
}

func testSpellings(t *testing.T, api *apiServers, c *container) {
	var urls, want strings.Builder
	for _, path := range deniedSpellings {
		fmt.Fprintf(&urls, " -o /dev/null 'https://api.test%s'", path)
		fmt.Fprintf(&want, "403 https://api.test%s\n", path)
	}
	for _, version := range httpVersions {
		assert.Equal(t, want.String(), c.succeeds(showResponse+version+`-w '%{http_code} %{url}\n'`+urls.String()))
	}
	assert.Empty(t, api.take())
}

func testFalseHost(t *testing.T, api *apiServers, c *container) {
	// The profile allows plain.test, which has no rules.
	for _, version := range httpVersions {
		assertDenied(t, c.succeeds(showResponse+version+"-H Host:plain.test https://api.test/acme/app"), "plain.test")
	}
	assertDenied(t, c.succeeds(showResponse+"--http1.1 --request-target https://plain.test/acme/app https://api.test"),
		"plain.test")
	assert.Empty(t, api.take())
}

const (
	uploadHead    = "POST /acme/upload HTTP/1.1\r\nHost: api.test\r\n"
	deniedRequest = "GET " + deniedPath + " HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n"
)

// sendRaw sends bytes over TLS, and returns the status of each response.
func (c *container) sendRaw(server, bytes string) []string {
	c.host.Helper()
	return statusesOf(c.succeeds(fmt.Sprintf("echo %s | base64 -d | %s%s; [ $? != 124 ]",
		base64.StdEncoding.EncodeToString([]byte(bytes)), rawTLS, server)))
}

func testSmuggling(t *testing.T, api *apiServers, c *container) {
	hidden := "0\r\n\r\n" + deniedRequest
	length := fmt.Sprintf("Content-Length: %d\r\n", len(hidden))
	for name, bytes := range map[string]string{
		"a pipeline":                 uploadHead + "Content-Length: 0\r\n\r\n" + deniedRequest,
		"a length and chunks":        uploadHead + length + "Transfer-Encoding: chunked\r\n\r\n" + hidden,
		"two lengths":                uploadHead + length + "Content-Length: 5\r\n\r\n" + hidden,
		"a space before the colon":   uploadHead + length + "Transfer-Encoding : chunked\r\n\r\n" + hidden,
		"an unknown transfer coding": uploadHead + length + "Transfer-Encoding: xchunked\r\n\r\n" + hidden,
		"a declined upgrade": "GET /acme/app HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n" +
			deniedRequest,
		"a tunnel": "CONNECT api.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n" + deniedRequest,
	} {
		statuses := c.sendRaw("api.test:443", bytes)
		if assert.NotEmpty(t, statuses, name) && len(statuses) > 1 {
			assert.Equal(t, []string{"403"}, statuses[1:], name)
		}
		assert.NotContains(t, fmt.Sprint(api.takeLines()), deniedPath, name)
	}
}

// serveRawHeads serves a port of api.test, and returns a journal of the header names in each request. Go's own server
// would hide how a request was framed.
func (api *apiServers) serveRawHeads(port string) *journal {
	names := &journal{}
	serveConnections(tls.NewListener(api.listenAsAPI(port)), func(conn net.Conn) {
		reader := textproto.NewReader(bufio.NewReader(conn))
		_, _ = reader.ReadLine()
		header, _ := reader.ReadMIMEHeader()
		for name := range header {
			names.add(name)
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
		_ = conn.(*tls.Conn).CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
	})
	return names
}

func testTwoLengths(t *testing.T, c *container, heads *journal) {
	const head = "POST /acme/upload HTTP/1.1\r\nHost: api.test:9443\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n"
	const body = "\r\n1\r\na\r\n0\r\n\r\n"
	require.Equal(t, []string{"204"}, c.sendRaw("api.test:9443", head+body))
	assert.Contains(t, heads.take(), "Host")

	assert.Len(t, c.sendRaw("api.test:9443", head+"Content-Length: 3\r\n"+body), 1)
	assert.NotSubset(t, heads.take(), []string{"Content-Length", "Transfer-Encoding"}, "a server could believe either")
}

func testMCPBodies(t *testing.T, api *apiServers, c *container) {
	const post = showResponse + "-H Content-Type:application/json -H Expect: --data-binary @- https://mcp.test/mcp "
	call := func(params string) string {
		return `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{` + params + `}}`
	}
	listed, unlisted := call(`"name":"get_issue"`), call(`"name":"delete_issue"`)
	padded := func(size int) string {
		return fmt.Sprintf(`{ echo '%s'; head -c %d /dev/zero | tr '\0' ' '; } | `, listed, size-len(listed)-1)
	}

	assert.Equal(t, []string{"200"}, statusesOf(c.succeeds(padded(4*mib)+post)))
	assert.Len(t, api.take(), 1)
	tooLarge := c.succeeds(padded(4*mib+1) + post)
	assert.Equal(t, []string{"413"}, statusesOf(tooLarge))
	assert.Contains(t, tooLarge, "4 MiB")
	assert.Empty(t, api.take())

	for name, command := range map[string]string{
		"a batch":         "echo '[" + listed + "," + unlisted + "]' | " + post,
		"a duplicate key": "echo '" + call(`"name":"get_issue","name":"delete_issue"`) + "' | " + post,
		"compression":     "echo '" + unlisted + "' | gzip | " + post + "-H Content-Encoding:gzip",
	} {
		assert.Contains(t, c.succeeds(command), "http.mcp_tools", name)
		assert.Empty(t, api.take(), name)
	}
}

func testHTTPCommands(t *testing.T, _ *apiServers, c *container) {
	assert.Contains(t, c.host.operate("network", "check", c.ID(), "https://api.test/acme/app"), "GET /acme/**")
	for _, subject := range [][]string{{c.ID()}, {"--policy", c.host.policy, "--profile", "test"}} {
		got := bulkhead(append(append([]string{"network", "check"}, subject...), "https://api.test"+deniedPath)...)
		assert.Equal(t, 1, got.code, got.stderr)
		assert.Contains(t, got.stdout, "* /acme/payroll/**")
	}
	assert.Equal(t, 1, bulkhead("network", "check", c.ID(), "--method", "DELETE", "https://api.test/acme/app").code)
	assert.Equal(t, 0, bulkhead("network", "check", c.ID(), "--tool", "get_issue", "https://mcp.test/mcp").code)
	assert.Equal(t, 1, bulkhead("network", "check", c.ID(), "--tool", "delete_issue", "https://mcp.test/mcp").code)

	c.succeeds(showResponse + "https://api.test/acme/payroll/audited")
	c.awaitHTTPRecord("blocked GET api.test/acme/payroll/audited")
	const line = "blocked GET api.test:443/acme/payroll/audited, status 403, by http.deny * /acme/payroll/**"
	assert.Contains(t, c.host.operate("audit", "--file", c.host.auditLog, "--event", "http"), line)
	assert.Contains(t, c.host.operate("audit", "--file", c.host.auditLog, c.ID()), "blocked GET api.test:443"+deniedPath)
}

func TestHTTPSecretGoesOnlyToItsOwnVerifiedHosts(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	api.mux.HandleFunc("api.test/redirect", func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, r.URL.Query().Get("to"), http.StatusFound)
	})
	bodies := &journal{}
	api.mux.HandleFunc("api.test/store", func(_ http.ResponseWriter, r *http.Request) {
		bodies.add(string(must(io.ReadAll(r.Body))))
	})
	// git.test is terminated too, for another secret.
	profile := api.profile(secretTable("API_KEY", "", "api.test", "*.api.test"), secretTable("GIT_TOKEN", "", "git.test"))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, withServiceKey, oci.WithEnv([]string{"GIT_TOKEN=" + gitToken}), api.withCA(t))
		api.runCases(t, c, []apiCase{
			{"its own hosts", testOwnHosts},
			{"a redirect", testRedirect},
			{"a bad certificate", testBadCertificates},
			{"a body, a URL or another header", func(t *testing.T, api *apiServers, c *container) {
				testOtherPlaces(t, api, c, bodies)
			}},
			{"plain HTTP", testPlainHTTP},
			{"echoes", testEchoes},
		})
		c.remove()
		assert.NotContains(t, readFile(h.auditLog), serviceKey)
	})
}

// withCA mounts the stand-in APIs' CA at /api-ca.pem, for requests whose TLS is not terminated.
func (api *apiServers) withCA(t testing.TB) oci.SpecOpts {
	return bind(writeFile(t, t.TempDir()+"/ca.pem", api.ca.PEM()), "/api-ca.pem", "ro")
}

func testOwnHosts(t *testing.T, api *apiServers, c *container) {
	for _, version := range httpVersions {
		c.succeeds(curl + version + withBearer + "https://api.test/")
		assert.Equal(t, "Bearer "+serviceKey, api.takeOne(t).authorization)
	}

	// The client is offered no more than the server has.
	assert.Equal(t, "1.1", c.succeeds(curl+`-w %{http_version} -H "X-Api-Key: $API_KEY" https://http1.api.test/`))
	assert.Equal(t, serviceKey, api.takeOne(t).apiKey)
}

func testRedirect(t *testing.T, api *apiServers, c *container) {
	placeholder := c.placeholder("API_KEY", serviceKey)
	// curl drops Authorization when it follows a redirect to another host, but it keeps X-Api-Key.
	const follow = curl + `-L -H "X-Api-Key: $API_KEY" https://api.test/redirect?to=`
	for _, target := range []string{"https://git.test/terminated", "http://plain.test/cleartext"} {
		c.succeeds(follow + target)
		requests := api.take()
		require.Len(t, requests, 2)
		assert.Equal(t, serviceKey, requests[0].apiKey)
		assert.Equal(t, placeholder, requests[1].apiKey)

		_, destination, _ := strings.Cut(target, "://")
		assert.Equal(t, []string{"API_KEY"}, c.awaitHTTPRecord("placeholder GET "+destination).Secrets)
	}

	// bulkhead cannot see into this one.
	c.succeeds(curl + `--cacert /api-ca.pem -H "X-Api-Key: $API_KEY" https://plain.test/`)
	assert.Equal(t, placeholder, api.takeOne(t).apiKey)
}

func testBadCertificates(t *testing.T, api *apiServers, c *container) {
	for name, reason := range map[string]string{
		"misnamed.api.test":  "elsewhere.test",
		"expired.api.test":   "has expired",
		"untrusted.api.test": "unknown authority",
	} {
		// -k must not turn off the proxy's own check.
		response := c.succeeds(showResponse + "-k " + withBearer + "https://" + name + "/")
		assert.Equal(t, []string{"502"}, statusesOf(response), name)
		assert.Contains(t, response, reason)
		assert.Contains(t, c.awaitHTTPRecord("failed GET "+name+"/ 502").Detail, reason)
	}
	assert.Empty(t, api.take())
}

func testOtherPlaces(t *testing.T, api *apiServers, c *container, bodies *journal) {
	placeholder := c.placeholder("API_KEY", serviceKey)
	c.succeeds(curl + withBearer + `-A "$API_KEY" -d "$API_KEY" "https://api.test/store?key=$API_KEY"`)
	request := api.takeOne(t)
	assert.Equal(t, "Bearer "+serviceKey, request.authorization)
	assert.Equal(t, "/store?key="+placeholder, request.target)
	assert.Equal(t, placeholder, request.header.Get("User-Agent"))
	assert.Equal(t, []string{placeholder}, bodies.take())
}

func testPlainHTTP(t *testing.T, api *apiServers, c *container) {
	c.succeeds(curl + withBearer + "http://api.test/cleartext")
	assert.Equal(t, "Bearer "+c.placeholder("API_KEY", serviceKey), api.takeOne(t).authorization)
	assert.Equal(t, []string{"API_KEY"}, c.awaitHTTPRecord("placeholder GET api.test/cleartext").Secrets)
}

func testEchoes(t *testing.T, api *apiServers, c *container) {
	placeholder := c.placeholder("API_KEY", serviceKey)
	// This prints the body, and then the header X-Echo.
	echoed := func(flags, as string) string {
		return c.succeeds(fetchPage + flags + "-D /tmp/head https://api.test/echo?as=" + as +
			` && sed -n 's/^x-echo: \(.*\)\r/\1/Ip' /tmp/head`)
	}
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	for _, tc := range []struct{ flags, as, want string }{
		{withBearer, "plain", "Bearer " + placeholder},
		{withBearer + "--compressed ", "gzip", "Bearer " + placeholder},
		{`-u "agent:$API_KEY" `, "plain", "Basic " + encode("agent:"+placeholder)},
	} {
		for _, version := range httpVersions {
			assert.Equal(t, tc.want+"\n"+tc.want+"\n", echoed(version+tc.flags, tc.as), tc.flags)
			assert.NotEqual(t, tc.want, api.takeOne(t).authorization, "the server gets the real key")
		}
	}

	// Here the server does the encoding. The characters that straddle an end of the key may stay as they were.
	got := echoed(withBearer, "base64")
	assert.Equal(t, "Bearer "+serviceKey, api.takeOne(t).authorization)
	require.Len(t, strings.Fields(got), 2)
	for line := range strings.FieldsSeq(got) {
		decoded, err := base64.StdEncoding.DecodeString(line)
		require.NoError(t, err)
		assert.Contains(t, string(decoded), placeholder[2:len(placeholder)-2])
	}
}
