package proxy

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tunnelWith returns what is sent to a proxy that has the given answer, and what is left of that answer.
func tunnelWith(answer string) (sent, unread string, err error) {
	var request bytes.Buffer
	response := bytes.NewBufferString(answer)
	conn := struct {
		io.Reader
		io.Writer
	}{response, &request}

	err = requestTunnel(conn, "site.test:22", "Basic secret")
	return request.String(), response.String(), err
}

func TestATunnelStartsRightAfterTheProxysAnswer(t *testing.T) {
	sent, unread, err := tunnelWith("HTTP/1.1 100 \r\n\r\nHTTP/1.0 200 Connection established\r\nVia: test\r\n\r\nSSH-2.0-x\r\n")
	require.NoError(t, err)
	assert.Equal(t, "CONNECT site.test:22 HTTP/1.1\r\nHost: site.test:22\r\nProxy-Authorization: Basic secret\r\n\r\n", sent)
	assert.Equal(t, "SSH-2.0-x\r\n", unread)

	_, _, err = tunnelWith("HTTP/1.1 407 secret\r\n\r\n")
	assert.ErrorContains(t, err, "407 Proxy Authentication Required; check network.proxy_auth_file")
}

func FuzzTunnelResponse(f *testing.F) {
	f.Add("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\ndata")
	f.Add("secret\r\n\r\n")
	f.Fuzz(func(t *testing.T, answer string) {
		_, unread, err := tunnelWith(answer)
		if err != nil {
			require.NotContains(t, err.Error(), "secret")
			return
		}
		require.True(t, strings.HasSuffix(answer[:len(answer)-len(unread)], "\n"), "nothing is read past the head")
	})
}
