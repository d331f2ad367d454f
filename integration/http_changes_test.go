package integration

import (
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHTTPRulesInAuditModeRecordWhatTheyWouldBlock(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	repository := api.serveGit("git.test")
	profile := api.profile("mode = 'audit'", fetchOnlyTables, httpTable("mcp.test:443", "mcp_tools = []"))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, oci.WithEnv([]string{"GIT_TOKEN=" + gitToken}))
		placeholder := c.placeholder("GIT_TOKEN", gitToken)

		c.succeeds(cloneWithToken + gitCommit + "pushed && git push -q origin HEAD:" + h.backend)
		assert.Equal(t, "pushed\n", shell(t, "git -C "+repository+" log -1 --format=%s "+h.backend))
		record := c.awaitHTTPRecord("would-block POST git.test/acme/app.git/git-receive-pack 200")
		assert.Equal(t, "http.allow", record.Rule)
		assert.Equal(t, []string{"GIT_TOKEN"}, record.Secrets)

		const call = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"delete_issue"}}`
		assert.Equal(t, "\n"+call, c.succeeds(fetchPage+"-H Content-Type:application/json -d '"+call+"' https://mcp.test/echo"))
		assert.Equal(t, []string{"delete_issue"}, c.awaitHTTPRecord("would-block POST mcp.test/echo").Tools)

		// Audit mode gives the secret to no other host.
		api.take()
		c.succeeds(curl + `-H "X-Api-Key: $GIT_TOKEN" https://mcp.test/`)
		assert.Equal(t, placeholder, api.takeOne(t).apiKey)
		c.exec(curl + `-H "X-Api-Key: $GIT_TOKEN" -H Host:pages.test https://git.test/`)
		for _, request := range api.take() {
			assert.Equal(t, placeholder, request.apiKey)
		}
	})
}

// serveEvents is an event stream that never ends.
func serveEvents(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/event-stream")
	for ; r.Context().Err() == nil; time.Sleep(20 * time.Millisecond) {
		_, _ = io.WriteString(w, "data: more\n\n")
		_ = http.NewResponseController(w).Flush()
	}
}

// keptConnection is one TLS connection to api.test, on which a test sends one request after another.
type keptConnection struct {
	client   *process
	requests *os.File
}

func (c *container) keepConnection(t *testing.T) *keptConnection {
	stdin, requests, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = requests.Close()
		_ = stdin.Close()
	})
	return &keptConnection{c.startExec("exec "+rawTLS+"api.test:443", stdin, nil), requests}
}

// get sends a request with the given header lines, and returns the status of its response.
func (k *keptConnection) get(path string, headers ...string) string {
	k.client.host.Helper()
	statuses := func() []string { return statusesOf(k.client.stdout.String()) }
	answered := len(statuses())
	lines := append([]string{"GET " + path + " HTTP/1.1", "Host: api.test"}, headers...)
	must(k.requests.WriteString(strings.Join(lines, "\r\n") + "\r\n\r\n"))
	eventually(k.client.host, "the response for "+path, func() bool { return len(statuses()) > answered })
	return statuses()[answered]
}

func TestHTTPReloadReachesOpenConnectionsAndSparesWhatIsStillAllowed(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	api.mux.HandleFunc("/events/", serveEvents)
	const before, after = `["GET /events/*", "GET /old"]`, `["GET /events/kept", "GET /new"]`
	const secretHost = `hosts = ["api.test:443"]`
	profile := api.profile(secretTable("API_KEY", "", "api.test:443"), httpTable("api.test", "allow = "+before))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, withServiceKey, api.withCA(t))
		placeholder := c.placeholder("API_KEY", serviceKey)
		stream := func(arguments string) *process { return c.startClient("exec curl -sSfN -m 400 "+arguments, "more") }
		var kept, ended []*process
		for _, version := range httpVersions {
			kept = append(kept, stream(version+"https://api.test/events/kept"))
			ended = append(ended, stream(version+"https://api.test/events/ended"))
		}
		// This one's TLS is not terminated, so nothing could judge it once its host has rules.
		ended = append(ended, stream("--cacert /api-ca.pem https://plain.test/events/ended"))

		connection := c.keepConnection(t)
		assert.Equal(t, "200", connection.get("/old"))
		assert.Equal(t, "403", connection.get("/new"))

		h.editPolicy(before, after+"\n"+httpTable("plain.test", `allow = ["GET /new"]`))
		assert.Equal(t, "200", connection.get("/old"), "an edit alone changes nothing")
		h.operate("policy", "reload", c.ID())

		assert.Equal(t, "403", connection.get("/old"))
		api.take()
		assert.Equal(t, "200", connection.get("/new", "X-Api-Key: "+placeholder))
		assert.Equal(t, serviceKey, api.takeOne(t).apiKey, "the placeholder outlasts a reload")
		for _, p := range ended {
			assertCutOff(t, p.finish(), "a stream that is no longer allowed")
		}
		for _, p := range kept {
			assertGoesOn(t, p)
		}
		assert.Equal(t, "ok\n", c.succeeds(fetchPage+"https://plain.test/new"), "a new host is terminated with the same CA")

		h.editPolicy(secretHost, `hosts = ["git.test:443"]`)
		h.operate("policy", "reload", c.ID())
		api.take()
		assert.Equal(t, "200", connection.get("/new", "X-Api-Key: "+placeholder, "Connection: close"))
		assert.Equal(t, placeholder, api.takeOne(t).apiKey, "a host that was removed no longer gets the secret")
		require.NoError(t, connection.requests.Close())
		connection.client.finish()
	})
}
