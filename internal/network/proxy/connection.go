package proxy

import (
	"container/list"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
	"github.com/bulkhead-runtime/bulkhead/internal/network/packet"
)

const (
	// dialTimeout bounds one attempt to reach a server. The client gets no answer then, and a client that still waits
	// starts another attempt with its next SYN.
	dialTimeout = 10 * time.Second
	// handshakeTimeout is how long a connection to a server waits for its client, which may have given up.
	handshakeTimeout = 20 * time.Second
	// refusalTimeout bounds the time spent on telling a client that it has been refused.
	refusalTimeout = time.Second
	// lastWordsTimeout is how long one side gets to take what the other sent before it reset the connection.
	lastWordsTimeout = 2 * time.Second
	// abandonedUploadTimeout is how long a server may read nothing of what a client sent before its FIN.
	abandonedUploadTimeout = 10 * time.Minute
)

var (
	// serverKeepAlive stands in for the client's own probes, which end at the proxy. It outlasts an outage of ten minutes.
	serverKeepAlive = net.KeepAliveConfig{Enable: true, Idle: time.Minute, Interval: 30 * time.Second, Count: 20}
	// closedClientKeepAlive finds out whether a client that has sent a FIN still has its socket. One that has not
	// answers with a reset.
	closedClientKeepAlive = net.KeepAliveConfig{Enable: true, Idle: sweepInterval, Interval: sweepInterval, Count: 60}
)

// connection is one of the sandbox's TCP connections, from its SYN until both of its sockets are closed.
type connection struct {
	relay *relay
	flow  packet.Flow
	// syn is nil if the kernel has accepted the client already.
	syn         *packet.Packet
	destination destination
	// inspected is whether the names that the client asks for are checked.
	inspected  bool
	inspection inspect.Connection
	// lifetime ends the dial, or the interception, when the connection is aborted.
	lifetime context.Context //nolint:containedctx // The connection's steps run in goroutines of their own.
	cancel   context.CancelFunc

	// relay.mu guards the fields below. The sockets do not change once start has been called.
	client, server   *net.TCPConn
	upload, download *socketPipe
	// serverName is the SNI, if the connection has been screened. intercepted is whether package intercept serves it.
	serverName  string
	intercepted bool
	// guarded is set if the connection is not inspected otherwise, and could ask for a host with HTTP rules in plain HTTP.
	guarded bool
	// screenedUnder has the settings by which it was decided whether to intercept the connection, or is nil until then.
	screenedUnder *settings
	// readySince is set while the connection is in relay.ready.
	readySince time.Time
	// halfClosed is the connection's place in relay.halfClosed, or nil.
	halfClosed *list.Element
	// unread is how much the client's socket held at the last sweep after its FIN, and unreadSince when that last changed.
	unread      int
	unreadSince time.Time
	// claims has the servers that the client has asked for.
	claims []inspect.Claim
	// finished counts the directions that have ended, and broken is whether one ended because its receiver had gone.
	finished int
	broken   bool
	// refusing is set while the client is being told of a refusal.
	refusing bool
	aborted  bool
}

func dial(ctx context.Context, address netip.AddrPort) (*net.TCPConn, error) {
	dialer := net.Dialer{Timeout: dialTimeout, KeepAliveConfig: serverKeepAlive}
	// Dialer.DialTCP would call bind(2), which the jail does not allow.
	conn, err := dialer.DialContext(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// connect connects to the server, and gives the client's SYN the same outcome.
func (c *connection) connect(ctx context.Context, s *settings) {
	r := c.relay
	d := c.destination
	if len(s.HTTP) > 0 && (!c.inspected || s.HasAddresses()) {
		r.lookUpRuledHosts(ctx, s)
	}

	server, forward, err := c.dialServer(ctx, s)
	c.inspection.Forward = forward
	if err != nil && s.usesProxy(d) && ctx.Err() == nil {
		r.reportFailure(d, "network.proxy: "+causeOf(err).Error())
		err = syscall.ECONNREFUSED
	}

	switch {
	case c.finishDial(server):
		c.answerSYN(packet.Relay)
	case os.IsTimeout(err):
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.EACCES):
		c.answerSYN(packet.Unreachable)
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET), ctx.Err() != nil:
		c.answerSYN(packet.Refuse)
	default:
		// The cause is on this host, such as a lack of ports.
		r.reportFailure(d, causeOf(err).Error())
		c.answerSYN(packet.Refuse)
	}
}

// dialServer connects to the destination. forward is as in dialThroughProxy.
func (c *connection) dialServer(ctx context.Context, s *settings) (conn *net.TCPConn, forward *inspect.ForwardProxy, err error) {
	d := c.destination
	switch {
	case s.usesProxy(d):
		return c.dialThroughProxy(ctx, s)
	case d.synthetic:
		conn, err = c.relay.dialAny(ctx, d.actual, d.Address.Port())
	default:
		conn, err = dial(ctx, d.Address)
	}
	return conn, nil, err
}

func (c *connection) answerSYN(verdict packet.Verdict) {
	if c.syn != nil {
		c.syn.Inject(c.relay.injector, verdict)
	}
}

// causeOf strips the addresses from a network error. With a new source port each time, no two records would be alike.
func causeOf(err error) error {
	if operation, ok := errors.AsType[*net.OpError](err); ok {
		return operation.Err
	}
	return err
}

// finishDial reports whether the connection goes on. server is nil if the dial failed.
func (c *connection) finishDial(server *net.TCPConn) bool {
	r := c.relay
	r.mu.Lock()
	defer r.mu.Unlock()

	c.server = server
	if server == nil || c.aborted {
		c.abortLocked()
		return false
	}
	if c.client != nil {
		c.start()
		return true
	}
	c.readySince = time.Now()
	r.ready[c.flow.Destination] = append(r.ready[c.flow.Destination], c)
	return true
}

// start serves a connection that has both of its sockets. The caller must hold relay.mu.
func (c *connection) start() {
	c.upload = newSocketPipe(c.server, c.client, c.relay.pipes, c.relay.windows)
	c.download = newSocketPipe(c.client, c.server, c.relay.pipes, c.relay.windows)
	s := c.relay.current.Load()
	if s.screens(c.destination) {
		go c.screen()
		return
	}
	c.screenedUnder = s
	c.passThrough()
}

// passThrough relays both directions without changing them.
func (c *connection) passThrough() {
	upload, download := c.upload, c.download
	if c.relay.interceptor != nil && c.serverName == "" {
		upload.watch = c.relay.interceptor.Watch(c.host, c.destination.Address.Port())
	}
	if !c.inspected && !c.guarded && c.inspection.Forward == nil {
		go c.copyRest(upload)
		go c.copyRest(download)
		return
	}

	c.inspection.Port = c.destination.Address.Port()
	c.inspection.Allows = c.allows
	c.inspection.Tolerates = c.tolerates
	go func() { c.afterInspection(upload, c.inspection.Upload(upload)) }()
	go func() { c.afterInspection(download, c.inspection.Download(download)) }()
}

func (c *connection) afterInspection(pipe *socketPipe, err error) {
	refusal, refused := errors.AsType[*inspect.Refusal](err)
	switch {
	case refused:
		pipe.window.release()
		c.refuse(refusal)
	case err != nil:
		c.finishDirection(pipe, err)
	default:
		// Parsing has grown this goroutine's stack, which a connection would otherwise keep for as long as it is open.
		go c.copyRest(pipe)
	}
}

func (c *connection) copyRest(pipe *socketPipe) {
	c.finishDirection(pipe, pipe.copyAll())
}

// finishDirection passes on the way in which one direction has ended: EOF as a half-close, and a reset as a reset.
func (c *connection) finishDirection(pipe *socketPipe, err error) {
	pipe.window.release()
	r := c.relay
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.aborted || c.refusing {
		return
	}

	_, receiverHasGone := errors.AsType[*writeError](err)
	switch {
	case receiverHasGone:
		// It may have sent something first, such as an error response, which the other direction is still delivering.
		c.broken = true
		_ = pipe.src.SetWriteDeadline(time.Now().Add(lastWordsTimeout))
	case !errors.Is(err, io.EOF) || c.broken:
		c.abortLocked()
		return
	default:
		_ = pipe.dst.CloseWrite()
	}

	c.finished++
	switch {
	case c.finished == 1 && pipe.src == c.client && !c.broken:
		c.halfClosed = r.halfClosed.PushBack(c)
		_ = c.client.SetKeepAliveConfig(closedClientKeepAlive)
	case c.finished == 2 && c.broken:
		c.abortLocked()
	case c.finished == 2:
		_ = c.client.Close()
		c.abandonLocked()
	}
}

// abandonLocked ends a connection whose client has sent all that it will. The kernel goes on delivering that to the server,
// as it would have if the client had closed a connection of its own.
func (c *connection) abandonLocked() {
	_ = c.server.Close()
	c.abortLocked()
}

// sweep ends the connection if its client has gone, and takes back the windows that it does not use.
func (c *connection) sweep() {
	c.relay.mu.Lock()
	defer c.relay.mu.Unlock()
	if _, isOpen := c.relay.all[c]; !isOpen {
		return
	}
	if c.upload == nil {
		if !c.readySince.IsZero() && time.Since(c.readySince) > handshakeTimeout {
			c.abortLocked()
		}
		return
	}
	c.upload.window.shrinkIfIdle()
	c.download.window.shrinkIfIdle()

	state := peerStateOf(c.client, c.broken)
	switch {
	case state == peerGone && c.halfClosed != nil:
		c.abandonLocked()
	case state == peerGone:
		c.abortLocked()
	case state == peerSentFIN && c.halfClosed == nil:
		c.watchAbandonedUploadLocked()
	}
}

// watchAbandonedUploadLocked is for a client whose FIN is behind data that the server has yet to take. The client has been
// told that the data has arrived, so it is kept for as long as the server makes progress.
func (c *connection) watchAbandonedUploadLocked() {
	if unread := unreadBytes(c.upload.srcRaw); unread != c.unread || c.unreadSince.IsZero() {
		c.unread = unread
		c.unreadSince = time.Now()
	}
	if time.Since(c.unreadSince) > abandonedUploadTimeout {
		c.abortLocked()
	}
}

// refuse ends a connection that may not go on. The client gets an error in its own protocol where there is room for one,
// because it would retry after a bare reset.
func (c *connection) refuse(refusal *inspect.Refusal) {
	c.reportRefusal(refusal)

	c.relay.mu.Lock()
	c.refusing = true
	c.relay.mu.Unlock()
	reset(c.server)

	if refusal.Reply != nil {
		_ = c.client.SetDeadline(time.Now().Add(refusalTimeout))
		_, _ = c.client.Write(refusal.Reply)
		_ = c.client.CloseWrite()
		// Closing with unread data would send a reset, which can overtake the reply.
		_, _ = io.Copy(io.Discard, c.client)
		_ = c.client.Close()
	}

	c.abort()
}

func (c *connection) abort() {
	c.upload.window.release()
	c.download.window.release()
	c.relay.mu.Lock()
	defer c.relay.mu.Unlock()
	c.abortLocked()
}

// abortLocked resets both sides. It may be called more than once.
func (c *connection) abortLocked() {
	c.aborted = true
	c.cancel()
	reset(c.client)
	reset(c.server)
	c.relay.removeLocked(c)
}

// reset closes a connection with an RST instead of a FIN. It accepts nil.
func reset(conn *net.TCPConn) {
	if conn != nil {
		_ = conn.SetLinger(0)
		_ = conn.Close()
	}
}
