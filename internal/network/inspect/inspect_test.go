package inspect

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func allowSiteOnly(name string) bool { return name == "site.test" }

// clientHello returns the first TLS record that crypto/tls sends for a server name.
func clientHello(name string) string {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }()

	hello := make([]byte, 4096)
	n, _ := server.Read(hello)
	return string(hello[:n])
}

// fragmented splits a TLS record into records of one byte each.
func fragmented(record string) string {
	typeAndVersion := record[:3]
	payload := record[5:]

	var records strings.Builder
	for _, b := range []byte(payload) {
		records.WriteString(typeAndVersion + "\x00\x01")
		records.WriteByte(b)
	}
	return records.String()
}

const (
	allowedRequest = "GET / HTTP/1.1\r\nHost: site.test\r\n\r\n"
	refusedRequest = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"
	upgradeRequest = "GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: websocket\r\n\r\n"
	// putHead is the start of a request whose other headers follow.
	putHead = "PUT / HTTP/1.1\r\nHost: site.test\r\n"
)

// inspectCases has streams from a client. Each is a part that must reach the server, then a part that must be refused.
var inspectCases = map[string]struct {
	forwarded, refused string
	nonWebPort         bool
}{
	"allowed SNI":                   {forwarded: clientHello("Site.Test") + "\x17 and so on"},
	"allowed SNI, fragmented":       {forwarded: fragmented(clientHello("site.test"))},
	"other SNI, fragmented":         {refused: fragmented(clientHello("other.test"))},
	"other SNI on a non-web port":   {refused: clientHello("other.test"), nonWebPort: true},
	"no SNI":                        {refused: clientHello("")},
	"two allowed requests":          {forwarded: allowedRequest + "GET / HTTP/1.1\r\nhost: SITE.test.:80\r\n\r\n"},
	"other host in a later request": {forwarded: allowedRequest, refused: refusedRequest},
	"body that looks like a request": {
		forwarded: putHead + "Content-Length: 36\r\n\r\n" + refusedRequest,
	},
	"request after a long body": {
		forwarded: putHead + "Content-Length: 200000\r\n\r\n" + strings.Repeat("x", 200000),
		refused:   refusedRequest,
	},
	"request after a chunked body": {
		forwarded: putHead + "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX: y\r\n\r\n",
		refused:   refusedRequest,
	},
	"other host in the URL":    {refused: "GET http://other.test/ HTTP/1.1\r\nHost: site.test\r\n\r\n"},
	"other host beside a URL":  {refused: "GET http://site.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"},
	"two Host headers":         {refused: "GET / HTTP/1.1\r\nHost: site.test\r\nHost: other.test\r\n\r\n"},
	"no Host header":           {refused: "GET / HTTP/1.0\r\n\r\n"},
	"cleartext HTTP/2":         {refused: "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", nonWebPort: true},
	"leading blank line":       {refused: "\r\n" + refusedRequest, nonWebPort: true},
	"oversized headers":        {refused: "GET / HTTP/1.1\r\nHost: site.test\r\nX: " + strings.Repeat("x", maxHeldBytes)},
	"WebSocket":                {forwarded: upgradeRequest + "\x81\x80frame"},
	"request after an upgrade": {forwarded: upgradeRequest, refused: refusedRequest},
	"SSH on a non-web port":    {forwarded: "SSH-2.0-OpenSSH_9.2 Debian\r\n\x00\x00", nonWebPort: true},
	"SSH on a web port":        {refused: "SSH-2.0-OpenSSH_9.2 Debian\r\n"},
}

func TestInspectForwardsOnlyAllowedNames(t *testing.T) {
	for name, tc := range inspectCases {
		t.Run(name, func(t *testing.T) {
			stream := tc.forwarded + tc.refused
			for _, client := range []io.Reader{strings.NewReader(stream), iotest.OneByteReader(strings.NewReader(stream))} {
				var server bytes.Buffer
				err := inspect(&server, client, !tc.nonWebPort, allowSiteOnly)

				_, refused := errors.AsType[*refusalError](err)
				assert.Equal(t, tc.refused != "", refused, "error: %v", err)
				// Equal would print both streams in full.
				assert.True(t, tc.forwarded == server.String(), "the server got %.80q", server.String())
			}
		})
	}
}

func FuzzInspect(f *testing.F) {
	for _, tc := range inspectCases {
		if stream := tc.forwarded + tc.refused; len(stream) < 4096 {
			f.Add([]byte(stream), tc.nonWebPort)
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte, nonWebPort bool) {
		var server bytes.Buffer
		err := inspect(&server, bytes.NewReader(stream), !nonWebPort, allowSiteOnly)
		if err == nil {
			require.Equal(t, string(stream), server.String())
		}
		require.True(t, bytes.HasPrefix(stream, server.Bytes()), "the server gets the client's bytes unchanged")

		server.Reset()
		_ = inspect(&server, bytes.NewReader(stream), true, func(string) bool { return false })
		require.Zero(t, server.Len(), "nothing passes on a web port without an allowed name")
	})
}
