package inspect

import (
	"bufio"
	"bytes"
	"cmp"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
)

const (
	allowedRequest = "GET / HTTP/1.1\r\nHost: site.test\r\n\r\n"
	refusedRequest = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"
	upgradeRequest = "GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: websocket\r\n\r\n"
	tunnelRequest  = "CONNECT site.test:443 HTTP/1.1\r\nHost: site.test:443\r\n\r\n"
	// putHead is the start of a request whose other headers follow.
	putHead = "PUT / HTTP/1.1\r\nHost: site.test\r\n"

	accepted = "HTTP/1.1 101 Switching Protocols\r\n\r\n"
	served   = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
	// h2Start is HTTP/2's preface, and an empty SETTINGS frame.
	h2Start = http2.ClientPreface + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"

	otherPort = 8080
)

// inspectCase is a client's stream: a part that must reach the server, then a part that must be refused.
type inspectCase struct {
	forwarded, refused string
	// early is how many bytes of refused may reach the server before the protocol is known.
	early     int
	port      uint16
	responses []string
}

func inspectCases() map[string]inspectCase {
	var both, second, trailers http2Client
	return map[string]inspectCase{
		"allowed SNI":                 {forwarded: clientHello("Site.Test") + "\x17 and so on"},
		"allowed SNI, fragmented":     {forwarded: fragmented(clientHello("site.test"))},
		"other SNI, fragmented":       {refused: fragmented(clientHello("other.test"))},
		"other SNI on a non-web port": {refused: clientHello("other.test"), port: otherPort, early: 2},
		"an odd version beside it":    {refused: "\x16\x00" + clientHello("other.test")[2:], port: otherPort, early: 5},
		"no SNI":                      {refused: clientHello("")},

		"two allowed requests":           {forwarded: allowedRequest + "GET / HTTP/1.1\r\nhost: SITE.test.:80\r\n\r\n"},
		"other host in a later request":  {forwarded: allowedRequest, refused: refusedRequest},
		"an empty line between requests": {forwarded: allowedRequest + "\r\n" + allowedRequest},
		"body that looks like a request": {forwarded: putHead + "Content-Length: 36\r\n\r\n" + refusedRequest},
		"request after a long body": {
			forwarded: putHead + "Content-Length: 200000\r\n\r\n" + strings.Repeat("x", 200000),
			refused:   refusedRequest,
		},
		"request after a chunked body": {
			forwarded: putHead + "Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nX: y\r\n\r\n",
			refused:   refusedRequest,
		},
		"a bare newline in a chunk": {forwarded: putHead + "Transfer-Encoding: chunked\r\n\r\n", refused: "2;\nhi\r\n"},
		"a path with a stray %":     {forwarded: "GET /50%off HTTP/1.1\r\nHost: site.test\r\n\r\n"},
		"a URL with one":            {forwarded: "GET http://site.test/%u00e9 HTTP/1.1\r\n\r\n"},
		"other host in that URL":    {refused: "GET http://other.test/%u00e9 HTTP/1.1\r\nHost: site.test\r\n\r\n"},
		"two lengths":               {refused: putHead + "Transfer-Encoding: chunked\r\nContent-Length: 3\r\n\r\n0\r\n\r\n"},
		"a hidden encoding":         {refused: putHead + "Transfer-Encoding : chunked\r\n\r\n"},
		"chunks in HTTP/1.0":        {refused: "PUT / HTTP/1.0\r\nHost: site.test\r\nTransfer-Encoding: chunked\r\n\r\n"},
		"other host in the URL":     {refused: "GET http://other.test/ HTTP/1.1\r\nHost: site.test\r\n\r\n"},
		"other port in the URL":     {refused: "GET http://site.test:25/ HTTP/1.1\r\nHost: site.test\r\n\r\n"},
		"other host beside a URL":   {refused: "GET http://site.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"},
		"two Host headers":          {refused: "GET / HTTP/1.1\r\nHost: site.test\r\nHost: other.test\r\n\r\n"},
		"no Host header":            {refused: "GET / HTTP/1.0\r\n\r\n"},
		"an address as the host":    {refused: "GET / HTTP/1.1\r\nHost: 203.0.113.1\r\n\r\n"},
		"oversized headers":         {refused: putHead + "X: " + strings.Repeat("x", 2*maxHeldBytes)},
		"HTTP on a non-web port":    {refused: refusedRequest, port: otherPort, early: len("GET / HTTP/1.1")},
		"leading blank line":        {refused: "\r\n" + refusedRequest, port: otherPort, early: len("\r\nGET / HTTP/1.1")},
		"an endless request line": {
			refused: "GET /" + strings.Repeat("x", 2*maxHeldBytes) + " HTTP/1.1\r\nHost: other.test\r\n\r\n",
			port:    otherPort,
			early:   len("GET / HTTP/1.1") + 2*maxHeldBytes,
		},

		"WebSocket":             {forwarded: upgradeRequest + "\x81\x80frame", responses: []string{accepted}},
		"after a continue":      {forwarded: upgradeRequest + "\x81", responses: []string{"HTTP/1.1 100 \r\n\r\n" + accepted}},
		"a declined upgrade":    {forwarded: upgradeRequest, refused: "\x81\x80frame", responses: []string{served}},
		"an unanswered upgrade": {forwarded: upgradeRequest, refused: "\x81\x80frame"},
		"request after one":     {forwarded: upgradeRequest, refused: refusedRequest, responses: []string{served}},
		"a 101 that was not asked for": {
			forwarded: allowedRequest, refused: "\x81\x80frame", responses: []string{accepted},
		},
		"a 101 inside an earlier body": {
			forwarded: allowedRequest + upgradeRequest,
			refused:   "\x81\x80frame",
			responses: []string{"HTTP/1.1 200 OK\r\nContent-Length: 36\r\n\r\n" + accepted, served},
		},
		"an upgrade after other responses": {
			forwarded: "HEAD / HTTP/1.1\r\nHost: site.test\r\n\r\n" + allowedRequest + upgradeRequest + "\x81",
			responses: []string{
				"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n",
				"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
				accepted,
			},
		},
		"other authority after an upgrade to h2c": {
			forwarded: "GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: h2c\r\n\r\n" + h2Start,
			refused:   new(http2Client).get(3, "other.test"),
			responses: []string{accepted},
		},

		"a tunnel":               {forwarded: tunnelRequest + clientHello("site.test"), responses: []string{served}},
		"other SNI in one":       {forwarded: tunnelRequest, refused: clientHello("other.test"), responses: []string{served}},
		"SSH in one to port 443": {forwarded: tunnelRequest, refused: "SSH-2.0-x\r\n", responses: []string{served}},
		"one to another site":    {refused: "CONNECT other.test:443 HTTP/1.1\r\n\r\n"},
		"one to another port":    {refused: "CONNECT site.test:25 HTTP/1.1\r\n\r\n"},
		"one after a challenge": {
			forwarded: tunnelRequest + tunnelRequest + clientHello("site.test"),
			responses: []string{"HTTP/1.1 407 \r\nContent-Length: 2\r\n\r\nno", served},
		},
		"one to an address": {
			forwarded: "CONNECT 203.0.113.1:443 HTTP/1.1\r\n\r\n" + clientHello(""),
			responses: []string{served},
		},
		"a server that pretends to open one": {
			forwarded: "CONNECT 203.0.113.1:80 HTTP/1.1\r\n\r\n",
			refused:   refusedRequest,
			early:     len("GET / HTTP/1.1"),
			responses: []string{served},
		},

		"h2c":                {forwarded: h2Start + both.get(1, "site.test:8080") + both.get(3, "site.test:8080")},
		"h2c with trailers":  {forwarded: h2Start + trailers.get(1, "site.test") + trailers.headers(1, "a", "b")},
		"other authority":    {forwarded: h2Start, refused: new(http2Client).get(1, "other.test"), port: otherPort},
		"in a second stream": {forwarded: h2Start + second.get(1, "site.test"), refused: second.get(3, "other.test")},
		"no authority":       {forwarded: h2Start, refused: new(http2Client).headers(1, ":method", "GET", ":path", "/")},
		"other host beside one": {
			forwarded: h2Start,
			refused:   new(http2Client).headers(1, ":authority", "site.test", "host", "x"),
		},
		"a tunnel through HTTP2": {
			forwarded: h2Start,
			refused:   new(http2Client).headers(1, ":method", "CONNECT", ":authority", "site.test"),
		},

		"SSH on a non-web port": {forwarded: "SSH-2.0-OpenSSH_9.2 Debian\r\n\x00\x00", port: otherPort},
		"SSH on a web port":     {refused: "SSH-2.0-OpenSSH_9.2 Debian\r\n"},
		"git on a web port":     {refused: "002egit-upload-pack /repo\x00host=site.test\x00"},
		"an access log":         {forwarded: `10.0.0.1 - - "GET / HTTP/1.1" 200 5` + "\n", port: otherPort},
		"a length of 790":       {forwarded: "\x16\x03\x00\x00\x07data", port: otherPort},
		"a length of 22":        {forwarded: "\x16\x00\x00\x00\x03\x01select", port: otherPort},
		"a long line of text":   {forwarded: "SET key " + strings.Repeat("x", 3*maxHeldBytes) + "\r\n", port: otherPort},
	}
}

func TestOnlyAllowedNamesAreForwarded(t *testing.T) {
	for name, tc := range inspectCases() {
		t.Run(name, func(t *testing.T) {
			stream := tc.forwarded + tc.refused
			for _, client := range []io.Reader{strings.NewReader(stream), iotest.OneByteReader(strings.NewReader(stream))} {
				got := converse(&Connection{Port: cmp.Or(tc.port, httpPort), Allows: allowSiteOnly}, client, tc.responses...)

				assert.Equal(t, tc.refused != "", got.refusal != nil, "refusal: %v", got.refusal)
				// Equal would print both streams in full.
				assert.True(t, strings.HasPrefix(stream, got.atServer), "the server got %.80q", got.atServer)
				assert.GreaterOrEqual(t, len(got.atServer), len(tc.forwarded))
				assert.LessOrEqual(t, len(got.atServer), len(tc.forwarded)+tc.early)
				assert.Equal(t, strings.Join(tc.responses, ""), got.atClient)
			}
		})
	}
}

// stalledAfter is a client that sends some bytes, and then waits for an answer until its pipe times out.
func stalledAfter(start string) io.Reader {
	return io.MultiReader(strings.NewReader(start), iotest.ErrReader(os.ErrDeadlineExceeded))
}

func TestAClientThatWaitsForAnAnswerIsNotHeldUp(t *testing.T) {
	for _, start := range []string{"002egit-upload-pack /repo\x00host=site.test\x00", "GET key", "a", "\x16"} {
		got := converse(&Connection{Port: otherPort, Allows: allowSiteOnly}, stalledAfter(start))
		assert.Equal(t, start, got.atServer)
	}
}

func TestAClientThatStopsInItsHeadersIsRefused(t *testing.T) {
	for _, start := range []string{"GET key", putHead, clientHello("site.test")[:50]} {
		got := converse(&Connection{Port: httpsPort, Allows: allowSiteOnly}, stalledAfter(start))
		assert.Empty(t, got.atServer)
		assert.ErrorContains(t, got.refusal, "it stopped for 30s")
	}
}

func TestAClientThatHangsUpIsNotRefused(t *testing.T) {
	for _, stream := range []string{allowedRequest, clientHello("site.test"), h2Start + new(http2Client).get(1, "site.test")} {
		for length := range len(stream) {
			got := converse(&Connection{Port: httpsPort, Allows: allowSiteOnly}, strings.NewReader(stream[:length]))
			require.Nil(t, got.refusal, "%q", stream[:length])
		}
	}
}

func TestARefusalIsSaidOnlyBetweenResponses(t *testing.T) {
	client := func() io.Reader { return strings.NewReader(allowedRequest + refusedRequest) }

	got := converse(&Connection{Port: httpPort, Allows: allowSiteOnly}, client(), served)
	response, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(got.refusal.Reply)), nil)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	assert.Equal(t, http.StatusForbidden, response.StatusCode)
	assert.Equal(t, "bulkhead: the egress policy does not allow other.test:80\n", string(body))

	const unfinished = "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"
	got = converse(&Connection{Port: httpPort, Allows: allowSiteOnly}, client(), unfinished)
	assert.Nil(t, got.refusal.Reply)
}

func TestRequestsAreRewrittenForAForwardProxy(t *testing.T) {
	run := func(stream string, responses ...string) outcome {
		c := &Connection{Port: httpPort, Allows: allowSiteOnly, Forward: &ForwardProxy{Authorization: "Basic secret"}}
		return converse(c, strings.NewReader(stream), responses...)
	}
	const rewritten = "GET http://site.test/a%2Fb HTTP/1.1\r\nProxy-Authorization: Basic secret\r\nHost: site.test:25\r\n\r\n"
	const request = "GET /a%2Fb HTTP/1.1\r\nHost: site.test:25\r\n\r\n"
	assert.Equal(t, rewritten+rewritten, run(request+request).atServer)

	const trace = "TRACE / HTTP/1.1\r\nHost: site.test\r\n\r\n"
	for _, stream := range []string{trace, tunnelRequest, h2Start, clientHello("site.test")} {
		got := run(stream)
		assert.NotNil(t, got.refusal)
		assert.Empty(t, got.atServer)
	}

	got := run("GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: other\r\n\r\n"+allowedRequest, accepted)
	assert.Equal(t, 1, strings.Count(got.atServer, "secret"), "what follows an upgrade goes to the server, and not the proxy")
}

func TestAForwardProxysErrorPageIsNotShown(t *testing.T) {
	const page = "Content-Length: 12\r\n\r\nBasic secret"
	for response, isShown := range map[string]bool{
		"HTTP/1.1 404 Not Found\r\n" + page:                                true,
		"HTTP/1.1 200 OK\r\n\r\nuntil the end":                             true,
		"HTTP/1.1 503 Service Unavailable\r\n" + page:                      false,
		"HTTP/1.1 404 Not Found\r\nX-Squid-Error: ERR_DNS_FAIL\r\n" + page: false,
		"not HTTP: Basic secret\r\n\r\n":                                   false,
	} {
		c := &Connection{Port: httpPort, Allows: allowSiteOnly, Forward: &ForwardProxy{Authorization: "Basic secret"}}
		got := converse(c, strings.NewReader(allowedRequest), response)
		if isShown {
			assert.Equal(t, response, got.atClient)
		} else {
			assert.NotContains(t, got.atClient, "secret")
		}
	}
}

func FuzzInspect(f *testing.F) {
	for _, tc := range inspectCases() {
		if stream := tc.forwarded + tc.refused; len(stream) < 4096 {
			f.Add(stream, strings.Join(tc.responses, ""), cmp.Or(tc.port, httpPort))
		}
	}
	f.Fuzz(func(t *testing.T, stream, response string, port uint16) {
		// The server answers only after an empty line with CRLF, so it must have closed if the client waits for less.
		responses := []string{response}
		if strings.Count(stream, "\n") != strings.Count(stream, "\r\n") {
			responses = nil
		}

		got := converse(&Connection{Port: port, Allows: allowSiteOnly}, strings.NewReader(stream), responses...)
		require.True(t, strings.HasPrefix(stream, got.atServer), "the server gets the client's bytes unchanged")
		if len(responses) > 0 && strings.Contains(got.atServer, "\r\n\r\n") {
			require.Equal(t, response, got.atClient, "the client gets all of the server's")
		}

		got = converse(&Connection{Port: httpPort, Allows: func(Claim) bool { return false }}, strings.NewReader(stream))
		if !strings.HasPrefix(stream, http2.ClientPreface) {
			require.Empty(t, got.atServer, "nothing passes on a web port without an allowed name")
		}
	})
}
