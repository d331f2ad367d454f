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

const (
	// maxHeldBytes bounds the client's data that is held back from the server while it is being checked.
	maxHeldBytes = 64 << 10
	// maxReportedNameLength bounds a refused name, which the workload chooses, in the audit log.
	maxReportedNameLength = 255
)

const (
	// tlsAccessDenied is a TLS record with the fatal alert access_denied.
	tlsAccessDenied = "\x15\x03\x03\x00\x02\x02\x31"
	httpForbidden   = "HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nbulkhead: this host is not in network.allow\n"
)

// refusalError means that the proxy must not let a connection continue.
type refusalError struct {
	reason string
	// name is the SNI or the HTTP host that was refused, if there was one.
	name string
	// reply tells the client of the refusal, in its own protocol.
	reply string
}

func (e *refusalError) Error() string { return e.reason }

var errNoServerName = &refusalError{reason: "it is not TLS or HTTP/1 that names its server"}

func refuseSNI(name string) *refusalError {
	return &refusalError{reason: "the server name in TLS is not allowed", name: truncateName(name), reply: tlsAccessDenied}
}

func refuseHTTPHost(name string) *refusalError {
	return &refusalError{reason: "the host in HTTP is not allowed", name: truncateName(name), reply: httpForbidden}
}

func truncateName(name string) string {
	return name[:min(len(name), maxReportedNameLength)]
}

// inspect copies from the client to the server. It holds back a TLS ClientHello until it has checked the SNI, and each
// HTTP/1 request until it has checked the host. allowed gets those names in lower case, with no trailing dot.
//
// Any other protocol is copied unchecked, but on a web port only after an HTTP request with an Upgrade header. If the
// connection is refused, the error is a *refusalError.
func inspect(server io.Writer, client io.Reader, isWebPort bool, allowed func(name string) bool) error {
	held := &holdingReader{client: client, server: server}
	in := &inspector{held: held, reader: bufio.NewReader(held), allowed: allowed}

	otherProtocolAllowed := !isWebPort
	for first := true; ; first = false {
		protocol, err := detectProtocol(in.reader)
		if errors.Is(err, io.EOF) && in.reader.Buffered() == 0 {
			return nil
		}

		switch {
		case protocol == protocolHTTP:
			// A server that declines an upgrade goes on reading requests, so a request that follows one is checked too.
			otherProtocolAllowed, err = in.forwardRequest()
			if err != nil {
				return err
			}
		case protocol == protocolTLS && first:
			if err := in.checkSNI(); err != nil {
				return err
			}
			return held.forwardRest()
		case otherProtocolAllowed:
			return held.forwardRest()
		default:
			return errNoServerName
		}
	}
}

// inspector checks the names in one client's stream.
type inspector struct {
	held *holdingReader
	// reader reads from held. What it has buffered is the end of held.data, and has not been parsed yet.
	reader  *bufio.Reader
	allowed func(name string) bool
}

func (in *inspector) allows(name string) bool {
	return in.allowed(strings.TrimSuffix(strings.ToLower(name), "."))
}

func (in *inspector) checkSNI() error {
	name := readSNI(in.reader)
	if name == "" {
		return errNoServerName
	}
	if !in.allows(name) {
		return refuseSNI(name)
	}
	return nil
}

// forwardRequest checks one HTTP request, and forwards it with its body. It reports whether it has an Upgrade header.
func (in *inspector) forwardRequest() (upgrade bool, err error) {
	request, err := http.ReadRequest(in.reader)
	if err != nil {
		return false, errNoServerName
	}

	// If the request target is an absolute URL, net/http uses its host and discards the Host header. A server might
	// use the header instead, so both are checked.
	head := in.held.data[:len(in.held.data)-in.reader.Buffered()]
	hosts := append([]string{request.Host}, hostHeaders(head)...)
	for _, host := range hosts {
		name := (&url.URL{Host: host}).Hostname()
		if !in.allows(name) {
			return false, refuseHTTPHost(name)
		}
	}

	// Reading the body finds where the next request starts. A bufio.Reader refills only once it has consumed its
	// buffer, so at each refill all that is held belongs to this request, and can be forwarded.
	in.held.forwardBeforeRead = true
	_, err = io.Copy(io.Discard, request.Body)
	in.held.forwardBeforeRead = false
	if err != nil {
		return false, err
	}

	upgrade = request.Header.Get("Upgrade") != ""
	return upgrade, in.held.forwardAllBut(in.reader.Buffered())
}

// hostHeaders returns the value of each Host header in the raw head of a request.
func hostHeaders(head []byte) []string {
	var hosts []string
	for line := range bytes.Lines(head) {
		key, value, _ := strings.Cut(string(line), ":")
		if strings.EqualFold(strings.TrimSpace(key), "host") {
			hosts = append(hosts, strings.TrimSpace(value))
		}
	}
	return hosts
}

// holdingReader reads from the client, and holds the exact bytes until they are forwarded to the server.
type holdingReader struct {
	client io.Reader
	server io.Writer
	data   []byte
	// forwardBeforeRead makes Read forward all that is held before it waits for more.
	forwardBeforeRead bool
}

func (h *holdingReader) Read(p []byte) (int, error) {
	if h.forwardBeforeRead {
		if err := h.forwardAllBut(0); err != nil {
			return 0, err
		}
	}

	room := maxHeldBytes - len(h.data)
	if room <= 0 {
		return 0, errNoServerName
	}
	n, err := h.client.Read(p[:min(len(p), room)])
	h.data = append(h.data, p[:n]...)
	return n, err
}

// forwardAllBut sends what is held to the server, except for the last keep bytes.
func (h *holdingReader) forwardAllBut(keep int) error {
	n := len(h.data) - keep
	if n == 0 {
		return nil
	}

	_, err := h.server.Write(h.data[:n])
	if keep == 0 {
		h.data = nil // An idle connection should not keep its buffer.
	} else {
		h.data = append(h.data[:0], h.data[n:]...)
	}
	return err
}

// forwardRest sends what is held, and then copies the rest of the stream unchecked.
func (h *holdingReader) forwardRest() error {
	if err := h.forwardAllBut(0); err != nil {
		return err
	}
	_, err := io.Copy(h.server, h.client)
	return err
}

// streamProtocol is the application protocol of a TCP stream.
type streamProtocol int

const (
	protocolOther streamProtocol = iota
	protocolTLS
	protocolHTTP
)

var (
	// requestLine is looser than HTTP's grammar, because some servers are too.
	requestLine = regexp.MustCompile(`(?i)^\s*[^\n]*\sHTTP/`)
	// requestLinePrefix matches text that could still turn out to be a request line.
	requestLinePrefix = regexp.MustCompile("^\\s*([-!#$%&'*+.^_`|~\\w]+([ \\t][^\\n]*)?)?$")
)

// detectProtocol peeks at the stream. It waits for more data only while the bytes so far could start an HTTP request,
// since a client of another protocol may be waiting for the server's reply.
func detectProtocol(reader *bufio.Reader) (streamProtocol, error) {
	const tlsHandshakeRecord = 0x16
	for need := 1; need <= reader.Size(); need = reader.Buffered() + 1 {
		if _, err := reader.Peek(need); err != nil {
			return protocolOther, err
		}
		start, _ := reader.Peek(reader.Buffered())
		switch {
		case start[0] == tlsHandshakeRecord:
			return protocolTLS, nil
		case requestLine.Match(start):
			return protocolHTTP, nil
		case !requestLinePrefix.Match(start):
			return protocolOther, nil
		}
	}
	// The buffer is full of what could be a request line with a very long target.
	return protocolHTTP, nil
}

// readSNI reads a TLS ClientHello and returns its server name, or "" if it has none or is malformed. It lets crypto/tls
// do the parsing, and aborts the handshake once that is done.
func readSNI(client io.Reader) string {
	var name string
	config := &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name = hello.ServerName
			return nil, errors.ErrUnsupported
		},
	}
	_ = tls.Server(readOnlyConn{reader: client}, config).Handshake()
	return name
}

// readOnlyConn is a net.Conn whose writes fail, so that no alert from crypto/tls reaches the client.
type readOnlyConn struct {
	net.Conn
	reader io.Reader
}

func (c readOnlyConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (readOnlyConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }
