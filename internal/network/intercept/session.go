package intercept

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

const (
	// handshakeTimeout bounds the TLS handshakes with the client and the server together.
	handshakeTimeout = 30 * time.Second
	// headerTimeout is nginx's. It does not apply to the wait between requests.
	headerTimeout  = time.Minute
	maxHeaderBytes = 64 << 10
	// maxStreams is what most HTTP/2 servers allow.
	maxStreams = 100
	// maxFrameSize bounds the buffer that net/http keeps for each HTTP/2 connection.
	maxFrameSize = 64 << 10

	alpnHTTP1 = "http/1.1"
	alpnHTTP2 = "h2"
)

// silent is for net/http's messages, which quote what either side has sent.
var silent = log.New(io.Discard, "", 0)

// session is the state of one Connection.
type session struct {
	*Interceptor
	Connection
	upstream *upstream
	// unanswered is set from when an HTTP/1 request starts to arrive until it reaches the handler.
	unanswered atomic.Bool
}

// Serve returns once the client's connection has been closed, or ctx has ended. It closes both connections.
func (i *Interceptor) Serve(ctx context.Context, connection Connection) {
	defer connection.Server.Close()
	defer connection.Client.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	s := &session{Interceptor: i, Connection: connection}
	server := s.newServer(ctx)
	// The client is told when the server has ended a connection, so that it resolves the name again for its next one.
	retire := sync.OnceFunc(func() { go func() { _ = server.Shutdown(ctx) }() })
	s.upstream = newUpstream(ctx, s, retire)
	defer s.upstream.close()

	var client net.Conn = &notifyingConn{Conn: connection.Client, onClose: cancel}
	if s.ServerName != "" {
		secured, err := s.handshake(ctx, client)
		if err != nil {
			s.reportHandshake(err)
			return
		}
		client = secured
	}

	// Serve returns at the listener's second Accept, and the connection is served by a goroutine of its own.
	_ = server.Serve(&singleListener{conn: client, address: client.LocalAddr()})
	<-ctx.Done()
}

// handshake completes TLS with the server first, so that the client can be given the protocol that the server has chosen.
func (s *session) handshake(ctx context.Context, client net.Conn) (*tls.Conn, error) {
	configFor := func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		certificate, err := s.certificates.certificateFor(s.ServerName)
		if err != nil {
			return nil, err
		}
		offered := slices.DeleteFunc(slices.Clone(hello.SupportedProtos), func(protocol string) bool {
			return protocol != alpnHTTP1 && protocol != alpnHTTP2
		})
		return &tls.Config{
			Certificates:           []tls.Certificate{*certificate},
			NextProtos:             s.upstream.negotiate(hello.Context(), offered),
			SessionTicketsDisabled: true,
			// Small first records help only on a slow path, and this one is a veth.
			DynamicRecordSizingDisabled: true,
		}, nil
	}

	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	secured := tls.Server(client, &tls.Config{GetConfigForClient: configFor})
	return secured, secured.HandshakeContext(ctx)
}

// reportHandshake leaves out a client that has only closed its connection, as one does with a spare that it has opened.
func (s *session) reportHandshake(err error) {
	operation, isAlert := errors.AsType[*net.OpError](err)
	isAlert = isAlert && operation.Op == "remote error"
	if errors.Is(err, io.EOF) || (operation != nil && !isAlert && operation.Op != "local error") {
		return
	}
	s.config.Report(network.Exchange{
		Action: network.Failed,
		Host:   s.ServerName,
		Port:   s.Port,
		Detail: "the TLS handshake with the workload failed, as it does if a program does not trust the sandbox's CA: " +
			truncate(err.Error()),
	})
}

func (s *session) newServer(ctx context.Context) *http.Server {
	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(s.ServerName != "")
	protocols.SetUnencryptedHTTP2(s.ServerName == "")

	return &http.Server{
		Handler:   s,
		Protocols: protocols,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams,
			MaxReadFrameSize:     maxFrameSize,
			// With less, the streams that wait for memory could take the whole window from those that they wait for.
			MaxReceiveBufferPerConnection: s.memory.uploadWindow * maxStreams,
			MaxReceiveBufferPerStream:     s.memory.uploadWindow,
		},
		ReadHeaderTimeout:            headerTimeout,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		BaseContext:                  func(net.Listener) context.Context { return ctx },
		ConnState:                    s.followState,
		ErrorLog:                     silent,
	}
}

// followState records the HTTP/1 requests that net/http refuses by itself, which never reach the handler.
func (s *session) followState(_ net.Conn, state http.ConnState) {
	wasUnanswered := s.unanswered.Swap(state == http.StateActive)
	if wasUnanswered && state == http.StateClosed {
		s.config.Report(network.Exchange{
			Action: network.Blocked,
			Host:   s.ServerName,
			Port:   s.Port,
			Detail: "it is not a complete and valid HTTP request, or its headers are too large",
		})
	}
}

// notifyingConn tells when net/http has finished with a connection, even one that it has handed over for a WebSocket.
type notifyingConn struct {
	net.Conn
	onClose func()
}

func (c *notifyingConn) Close() error {
	defer c.onClose()
	return c.Conn.Close()
}

// CloseWrite lets net/http send a FIN before it closes a connection with unread data, so that its response is not lost.
func (c *notifyingConn) CloseWrite() error {
	return closeWrite(c.Conn)
}

func closeWrite(conn io.Closer) error {
	if halfCloser, ok := conn.(interface{ CloseWrite() error }); ok {
		return halfCloser.CloseWrite()
	}
	return errors.ErrUnsupported
}

// singleListener is a net.Listener that has one connection.
type singleListener struct {
	once    sync.Once
	conn    net.Conn
	address net.Addr
}

func (l *singleListener) Accept() (conn net.Conn, err error) {
	err = net.ErrClosed
	l.once.Do(func() { conn, err = l.conn, nil })
	return conn, err
}

func (l *singleListener) Close() error   { return nil }
func (l *singleListener) Addr() net.Addr { return l.address }
