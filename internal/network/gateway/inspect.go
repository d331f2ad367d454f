package gateway

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"
)

// maxHeld is the most that is kept from the server while it is being checked.
const maxHeld = 64 << 10

// refusal is why a connection may not go on.
type refusal struct {
	why, name string
	// reply says so to the client, in its own protocol.
	reply string
}

func (r *refusal) Error() string { return r.why }

func (r *refusal) with(name string) *refusal {
	return &refusal{r.why, name[:min(len(name), 255)], r.reply}
}

const (
	accessDeniedAlert = "\x15\x03\x03\x00\x02\x02\x31"
	forbidden         = "HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nbulkhead: this host is not in network.allow\n"
)

var (
	errTLSName  = &refusal{why: "the server name in TLS is not allowed", reply: accessDeniedAlert}
	errHTTPHost = &refusal{why: "the host in HTTP is not allowed", reply: forbidden}
	errNameless = &refusal{why: "it is not TLS or HTTP/1 that names its server"}
)

// inspect copies from the client to the server, and holds back each TLS hello and
// HTTP request until it has seen an allowed name in it. Another protocol passes
// as it is, unless web is set.
func inspect(server io.Writer, client io.Reader, web bool, allowed func(name string) bool) error {
	held := &holder{client: client, server: server}
	in := bufio.NewReader(held)
	allows := func(name string) bool { return allowed(strings.TrimSuffix(strings.ToLower(name), ".")) }
	for first, mayChange := true, !web; ; first = false {
		switch kind, err := classify(in); {
		case errors.Is(err, io.EOF) && in.Buffered() == 0:
			return nil
		case kind == isHTTP:
			// A server goes on reading requests if it declines an upgrade, so each is still looked at.
			if mayChange, err = passRequest(in, held, allows); err != nil {
				return err
			}
			continue
		case kind == isTLS && first:
			if name := serverName(in); name == "" {
				return errNameless
			} else if !allows(name) {
				return errTLSName.with(name)
			}
		case !mayChange:
			return errNameless
		}
		if err := held.release(0); err != nil {
			return err
		}
		_, err := io.Copy(server, client)
		return err
	}
}

// holder keeps what has been read from the client until it is released to the server.
type holder struct {
	client io.Reader
	server io.Writer
	data   []byte
	// beforeRead is called before each wait for more.
	beforeRead func() error
}

func (h *holder) Read(p []byte) (int, error) {
	if h.beforeRead != nil {
		if err := h.beforeRead(); err != nil {
			return 0, err
		}
	}
	if len(h.data) >= maxHeld {
		return 0, errNameless
	}
	n, err := h.client.Read(p[:min(len(p), maxHeld-len(h.data))])
	h.data = append(h.data, p[:n]...)
	return n, err
}

// release sends all but the last keep bytes.
func (h *holder) release(keep int) error {
	n := len(h.data) - keep
	if n == 0 {
		return nil
	}
	_, err := h.server.Write(h.data[:n])
	if h.data = append(h.data[:0], h.data[n:]...); keep == 0 {
		h.data = nil
	}
	return err
}

type protocolKind int

const (
	isOther protocolKind = iota
	isTLS
	isHTTP
)

var (
	// requestLine is looser than HTTP's grammar, as some servers are.
	requestLine = regexp.MustCompile(`(?i)^\s*[^\n]*\sHTTP/`)
	// requestStart is text that could still turn out to be a request line.
	requestStart = regexp.MustCompile("^\\s*([-!#$%&'*+.^_`|~\\w]+([ \\t][^\\n]*)?)?$")
)

// classify waits only while the bytes so far could start an HTTP request.
func classify(in *bufio.Reader) (protocolKind, error) {
	const handshakeRecord = 0x16
	for want := 1; want <= in.Size(); want = in.Buffered() + 1 {
		if _, err := in.Peek(want); err != nil {
			return isOther, err
		}
		start, _ := in.Peek(in.Buffered())
		switch {
		case start[0] == handshakeRecord:
			return isTLS, nil
		case requestLine.Match(start):
			return isHTTP, nil
		case !requestStart.Match(start):
			return isOther, nil
		}
	}
	return isHTTP, nil // with a very long target
}

// passRequest checks and forwards one request. It reports whether that asks for another protocol.
func passRequest(in *bufio.Reader, held *holder, allows func(string) bool) (upgrade bool, _ error) {
	request, err := http.ReadRequest(in)
	if err != nil {
		return false, errNameless
	}
	// Where the target has a host too, net/http goes by that one, and a server might not.
	hosts := []string{request.Host}
	for line := range bytes.Lines(held.data[:len(held.data)-in.Buffered()]) {
		if key, value, _ := strings.Cut(string(line), ":"); strings.EqualFold(strings.TrimSpace(key), "host") {
			hosts = append(hosts, strings.TrimSpace(value))
		}
	}
	for _, host := range hosts {
		if name := (&url.URL{Host: host}).Hostname(); !allows(name) {
			return false, errHTTPHost.with(name)
		}
	}
	// A reader refills only once it has used all that it had.
	held.beforeRead = func() error { return held.release(0) }
	_, err = io.Copy(io.Discard, request.Body)
	held.beforeRead = nil
	if err != nil {
		return false, err
	}
	return request.Header.Get("Upgrade") != "", held.release(in.Buffered())
}

// serverName has crypto/tls read a client's hello, and returns the name in it.
func serverName(hello io.Reader) (name string) {
	_ = tls.Server(deafConn{hello: hello}, &tls.Config{GetConfigForClient: func(h *tls.ClientHelloInfo) (*tls.Config, error) {
		name = h.ServerName
		return nil, errors.ErrUnsupported
	}}).Handshake()
	return name
}

// deafConn is a connection whose peer hears nothing.
type deafConn struct {
	net.Conn
	hello io.Reader
}

func (c deafConn) Read(p []byte) (int, error) { return c.hello.Read(p) }
func (deafConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }
