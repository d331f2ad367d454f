package integration

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
)

// The proxy counts toward the sandbox's memory limit, and the sandbox ends if the OOM killer picks it.
func TestHTTPHeavyTrafficFitsInASmallSandbox(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	api := newFakeInternet(t).api
	const size = 4 * mib
	block := make([]byte, size)
	api.mux.HandleFunc("/large/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(size))
		_, _ = w.Write(block)
	})
	api.mux.HandleFunc("/sink", func(w http.ResponseWriter, r *http.Request) {
		received, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprintln(w, received)
	})
	profile := api.profile(secretTable("API_KEY", "", "api.test:443"), httpTable("mcp.test:443", `mcp_tools = ["search"]`))
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", profile)
	c := api.startSandbox(h, withServiceKey, withMemory(64*mib))

	// curl itself would run out of memory if it loaded every root for each connection.
	const parallel = "curl -sSf --no-progress-meter -m 100 --cacert /etc/bulkhead-trust/ca.pem --parallel --parallel-max 100 "
	const downloads = " 'https://api.test/large/[1-100]' | (sleep 1; wc -c)"
	assert.Equal(t, fmt.Sprintln(100*size), c.succeeds(parallel+"--http2"+downloads))
	assert.Equal(t, fmt.Sprintln(100*size), c.succeeds(parallel+"--http1.1 --parallel-immediate"+downloads))

	c.succeeds(`(printf '{"id":1,"method":"tools/call","params":{"name":"search","arguments":"'
		head -c 3000000 /dev/zero | tr '\0' a; printf '"}}') >/tmp/call`)
	assert.Equal(t, "16\n", c.succeeds(parallel+"-X POST -T /tmp/call 'https://mcp.test/sink?[1-16]' | grep -c ^30000"))

	c.succeeds(`(printf '['; yes 0, | head -n 2000000 | tr -d '\n'; printf '0]') >/tmp/call`)
	assert.Contains(t, c.succeeds("curl -sS -X POST -T /tmp/call https://mcp.test/sink"), "more than 256 messages")
}
