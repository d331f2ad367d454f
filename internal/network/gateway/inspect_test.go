package gateway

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

func isSite(name string) bool { return name == "site.test" }

func clientHello(name string) string {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }()
	hello := make([]byte, 4096)
	n, _ := server.Read(hello)
	return string(hello[:n])
}

// inRecords spreads a hello over TLS records of one byte.
func inRecords(hello string) string {
	var records strings.Builder
	for _, b := range []byte(hello[5:]) {
		records.WriteString(hello[:3] + "\x00\x01" + string([]byte{b}))
	}
	return records.String()
}

const (
	goodRequest = "GET / HTTP/1.1\r\nHost: site.test\r\n\r\n"
	badRequest  = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"
	upgrade     = "GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: websocket\r\n\r\n"
)

// streams has what must reach the server, and then what must be refused.
var streams = map[string]struct {
	passes, refused string
	otherPort       bool
}{
	"TLS":                         {passes: clientHello("Site.Test") + "\x17 and so on"},
	"a hello in pieces":           {passes: inRecords(clientHello("site.test"))},
	"another name in pieces":      {refused: inRecords(clientHello("other.test"))},
	"another name on any port":    {refused: clientHello("other.test"), otherPort: true},
	"no name":                     {refused: clientHello("")},
	"requests":                    {passes: goodRequest + "GET / HTTP/1.1\r\nhost: SITE.test.:80\r\n\r\n"},
	"a later request":             {passes: goodRequest, refused: badRequest},
	"a body like a request":       {passes: "PUT / HTTP/1.1\r\nHost: site.test\r\nContent-Length: 36\r\n\r\n" + badRequest},
	"a long body":                 {passes: "PUT / HTTP/1.1\r\nHost: site.test\r\nContent-Length: 200000\r\n\r\n" + strings.Repeat("x", 200000), refused: badRequest},
	"chunks":                      {passes: "PUT / HTTP/1.1\r\nHost: site.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX: y\r\n\r\n", refused: badRequest},
	"a host in the target":        {refused: "GET http://other.test/ HTTP/1.1\r\nHost: site.test\r\n\r\n"},
	"a host behind the target":    {refused: "GET http://site.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"},
	"two hosts":                   {refused: "GET / HTTP/1.1\r\nHost: site.test\r\nHost: other.test\r\n\r\n"},
	"no host":                     {refused: "GET / HTTP/1.0\r\n\r\n"},
	"HTTP/2 in the clear":         {refused: "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", otherPort: true},
	"a blank line first":          {refused: "\r\n" + badRequest, otherPort: true},
	"endless headers":             {refused: "GET / HTTP/1.1\r\nHost: site.test\r\nX: " + strings.Repeat("x", maxHeld)},
	"an upgrade":                  {passes: upgrade + "\x81\x80frame"},
	"a request after an upgrade":  {passes: upgrade, refused: badRequest},
	"SSH":                         {passes: "SSH-2.0-OpenSSH_9.2 Debian\r\n\x00\x00", otherPort: true},
	"another protocol on the web": {refused: "SSH-2.0-OpenSSH_9.2 Debian\r\n"},
}

func TestOnlyWhatNamesAnAllowedServerReachesIt(t *testing.T) {
	for name, s := range streams {
		for _, client := range []io.Reader{strings.NewReader(s.passes + s.refused), iotest.OneByteReader(strings.NewReader(s.passes + s.refused))} {
			var server bytes.Buffer
			err := inspect(&server, client, !s.otherPort, isSite)
			_, refused := errors.AsType[*refusal](err)
			assert.Equal(t, s.refused != "", refused, "%s: %v", name, err)
			assert.True(t, s.passes == server.String(), "%s: the server got %.80q", name, server.String())
		}
	}
}

func FuzzInspect(f *testing.F) {
	for _, s := range streams {
		if stream := s.passes + s.refused; len(stream) < 4096 {
			f.Add([]byte(stream), s.otherPort)
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte, otherPort bool) {
		var server bytes.Buffer
		if err := inspect(&server, bytes.NewReader(stream), !otherPort, isSite); err == nil {
			require.Equal(t, string(stream), server.String())
		}
		require.True(t, bytes.HasPrefix(stream, server.Bytes()))
		server.Reset()
		_ = inspect(&server, bytes.NewReader(stream), true, func(string) bool { return false })
		require.Zero(t, server.Len(), "nothing passes on a web port without an allowed name")
	})
}

func FuzzPacket(f *testing.F) {
	f.Add([]byte("\x45\x00\x00\x1c\x00\x00\x00\x00\x40\x11\x00\x00\x0a\x00\x00\x01\x0a\x00\x00\x02\x00\x01\x00\x07\x00\x08\x00\x00"))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if protocol, to := parsePacket(packet); to.Port() != 0 {
			require.Contains(t, []string{"tcp", "udp"}, protocol)
		}
	})
}
