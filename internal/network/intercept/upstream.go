package intercept

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	// serverHandshakeTimeout leaves time to tell the client why it failed.
	serverHandshakeTimeout = handshakeTimeout / 2
	// maxFirstIdle is how long the first connection may wait for a request. Nothing notices if the server closes it before.
	maxFirstIdle = 3 * time.Second
	// maxDials keeps a burst of HTTP/2 requests from each making a connection. net/http stops counting one that is full.
	maxDials               = 1
	maxResponseHeaderBytes = 256 << 10
	// continueTimeout is how long a request with "Expect: 100-continue" waits for the server, as curl does.
	continueTimeout = time.Second
)

// upstream is the server's side of a session. It most often has one connection. It makes another if the server retires that
// one while the client's is in use, if the server allows fewer streams than the client opens, or for small windows.
type upstream struct {
	session *session
	// lifetime ends with the session, and closes every connection.
	lifetime context.Context //nolint:containedctx // net/http dials with a request's context, which ends sooner.
	// retire is called when a connection that has had requests is closed.
	retire func()
	// protocols are offered in ALPN. They do not change once negotiate has returned.
	protocols []string

	// mu guards the fields below.
	mu sync.Mutex
	// roots are those that the connections have been verified against.
	roots *x509.CertPool
	// transports has a transport for each size of HTTP/2's window.
	transports map[int]*http.Transport
	// These have the outcome of the first connection, until a request takes it.
	first     net.Conn
	firstErr  error
	firstMade time.Time
}

// connectError means that nothing has been sent to the server.
type connectError struct{ error }

func newUpstream(lifetime context.Context, s *session, retire func()) *upstream {
	return &upstream{
		session:    s,
		lifetime:   lifetime,
		retire:     retire,
		roots:      s.settings().roots,
		transports: map[int]*http.Transport{},
		first:      s.Server,
		firstMade:  time.Now(),
	}
}

// negotiate completes TLS on the first connection, and returns the protocols to offer to the client. After a failure, the
// client is let in all the same, so that its request can be answered with the reason.
func (u *upstream) negotiate(ctx context.Context, offered []string) []string {
	u.protocols = offered
	secured, err := u.secure(ctx, u.session.Server)
	u.firstMade = time.Now()
	if err != nil {
		u.first, u.firstErr = nil, err
		return offered
	}

	u.first = secured
	u.protocols = nil
	if chosen := secured.ConnectionState().NegotiatedProtocol; chosen != "" {
		u.protocols = []string{chosen}
	}
	return u.protocols
}

// secure verifies that the server has a certificate for the name in the client's SNI.
func (u *upstream) secure(ctx context.Context, conn net.Conn) (*tls.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, serverHandshakeTimeout)
	defer cancel()

	secured := tls.Client(conn, &tls.Config{
		ServerName: u.session.ServerName,
		RootCAs:    u.session.settings().roots,
		NextProtos: u.protocols,
	})
	err := secured.HandshakeContext(ctx)
	if err == nil {
		return secured, nil
	}

	_ = conn.Close()
	if unknown, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return nil, fmt.Errorf("the host does not trust the server's CA; if it is yours, put it in network.ca_file: %w", unknown)
	}
	if invalid, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return nil, fmt.Errorf("the server's certificate is not valid: %w", invalid.Err)
	}
	return nil, fmt.Errorf("the TLS handshake with the server failed: %w", err)
}

// dial ignores the address that net/http asks for, since every request of a session goes to the server that was judged.
func (u *upstream) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, err := u.takeFirst()
	if conn == nil && err == nil {
		conn, err = u.dialAgain(ctx)
	}
	if err != nil {
		return nil, &connectError{err}
	}
	closing := &notifyingConn{Conn: conn, onClose: u.retire}
	if secured, isTLS := conn.(*tls.Conn); isTLS {
		return &securedConn{notifyingConn: closing, secured: secured}, nil
	}
	return closing, nil
}

// securedConn lets net/http see which protocol has been negotiated.
type securedConn struct {
	*notifyingConn
	secured *tls.Conn
}

func (c *securedConn) ConnectionState() tls.ConnectionState { return c.secured.ConnectionState() }

// takeFirst returns neither a connection nor an error if the first connection is used or stale.
func (u *upstream) takeFirst() (net.Conn, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	conn, err := u.first, u.firstErr
	u.first, u.firstErr = nil, nil

	if conn != nil && time.Since(u.firstMade) > maxFirstIdle {
		_ = conn.Close()
		conn = nil
	}
	return conn, err
}

func (u *upstream) dialAgain(ctx context.Context) (net.Conn, error) {
	dialed, err := u.session.Dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("the server cannot be reached: %w", err)
	}
	stop := context.AfterFunc(u.lifetime, func() { _ = dialed.Close() })
	conn := &notifyingConn{Conn: dialed, onClose: func() { stop() }}
	if u.session.ServerName == "" {
		return conn, nil
	}
	return u.secure(ctx, conn)
}

// transportFor returns the transport for a request. isFast is whether it may have a large window.
func (u *upstream) transportFor(request *http.Request, s *settings, isFast bool) *http.Transport {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.roots != s.roots {
		// The requests in progress keep their connections, which end with the session.
		u.roots = s.roots
		u.firstMade = time.Time{}
		u.firstErr = nil
		clear(u.transports)
	}

	window := smallWindow
	if isFast || request.ProtoMajor == 1 {
		window = u.session.memory.downloadWindow
	}
	if u.transports[window] == nil {
		u.transports[window] = u.newTransport(request, window)
	}
	return u.transports[window]
}

// newTransport takes the version of HTTP from the request if there is no TLS to negotiate it.
func (u *upstream) newTransport(request *http.Request, window int) *http.Transport {
	isPlainHTTP2 := u.session.ServerName == "" && request.ProtoMajor == 2
	protocols := new(http.Protocols)
	protocols.SetHTTP1(!isPlainHTTP2)
	protocols.SetHTTP2(u.session.ServerName != "")
	protocols.SetUnencryptedHTTP2(isPlainHTTP2)

	return &http.Transport{
		DialContext:            u.dial,
		DialTLSContext:         u.dial,
		Protocols:              protocols,
		DisableCompression:     true,
		MaxConnsPerHost:        maxDials,
		MaxResponseHeaderBytes: maxResponseHeaderBytes,
		ExpectContinueTimeout:  continueTimeout,
		HTTP2:                  &http.HTTP2Config{MaxReadFrameSize: maxFrameSize, MaxReceiveBufferPerStream: window},
	}
}

// close ends the idle connections in order, with TLS's close_notify.
func (u *upstream) close() {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, transport := range u.transports {
		transport.CloseIdleConnections()
	}
}
