package intercept

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/httprule"
	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

const (
	// halfCloseGrace is how long an HTTP/1 request goes on after the client's FIN. Most often the client has given up, but
	// one such as netcat has only finished sending.
	halfCloseGrace = time.Second

	maxReplayedBody = 1 << 20
)

// exchange is one request and its response.
type exchange struct {
	*session
	writer http.ResponseWriter
	// request is as the client sent it, and is never changed.
	request *http.Request
	server  egress.Target
	path    string
	// body has the whole of the request's body, even if some has been read ahead. wholeBody is set if all has.
	body      io.Reader
	wholeBody []byte
	share     share
	cancel    context.CancelFunc
	// isBodySent is set once the transport has read all that was read ahead.
	isBodySent atomic.Bool

	// tools is set if the server has mcp_tools.
	tools *toolRequest

	// Interceptor.admit sets these. credentials has those whose values go into the request.
	settings    *settings
	verdict     httprule.Verdict
	credentials []credential

	// masks is nil unless the server is one of a secret's hosts.
	masks  func() *scrub.Set
	buffer responseBuffer
}

// ServeHTTP takes a request through each step.
func (s *session) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	s.unanswered.Store(false)
	x := &exchange{session: s, writer: w, request: request, path: pathOf(request), body: request.Body}
	x.server, _ = serverOf(request, s.Port)
	x.server.Name = cmp.Or(s.ServerName, x.server.Name)

	ctx, cancel := x.newContext()
	defer cancel()
	x.cancel = cancel

	x.share.memory = s.memory
	defer x.share.release()
	if x.share.begin(ctx) != nil {
		panic(http.ErrAbortHandler)
	}

	x.verdict = x.checkTarget()
	x.readAhead(ctx)
	if !x.verdict.Allowed || !s.admit(x) {
		x.refuse()
		return
	}
	defer s.release(x)

	header, err := x.substitute(ctx)
	if err != nil {
		x.fail(err)
		return
	}
	x.forward(ctx, header)
}

func (x *exchange) newContext() (context.Context, context.CancelFunc) {
	parent := x.request.Context()
	if x.request.ProtoMajor != 1 {
		return context.WithCancel(parent)
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	stop := context.AfterFunc(parent, func() { time.AfterFunc(halfCloseGrace, cancel) })
	return ctx, func() {
		stop()
		cancel()
	}
}

// readAhead reads the body if the rules need it, or if it is small enough to be sent again.
func (x *exchange) readAhead(ctx context.Context) {
	s := x.Interceptor.settings()
	rules, _ := httprule.For(s.HTTP, x.server)
	length := x.request.ContentLength
	switch {
	case !x.verdict.Allowed:
	case rules.LimitsTools():
		x.tools = x.readToolRequest(ctx)
	case x.request.ProtoMajor == 2 && 0 < length && length <= maxReplayedBody && x.share.tryBody(length):
		_ = x.readWholeBody(length) // The transport meets the error again.
	}
	x.watchForPlaceholders(s)
}

// readWholeBody sets x.wholeBody, or fails with errBodyTooLarge if the body has more than limit bytes.
func (x *exchange) readWholeBody(limit int64) error {
	body := bytes.NewBuffer(make([]byte, 0, max(x.request.ContentLength, 0)+bytes.MinRead))
	length, err := body.ReadFrom(io.LimitReader(x.request.Body, limit+1))
	x.share.shrinkBody(length)
	x.body = io.MultiReader(x.readerOf(body.Bytes()), x.request.Body)
	switch {
	case err != nil:
		x.body = io.MultiReader(bytes.NewReader(body.Bytes()), &pieceReader{err: err})
		return err
	case length > limit:
		return errBodyTooLarge
	}
	x.wholeBody = body.Bytes()
	return nil
}

// readerOf returns a reader of a body that has been read ahead. It lets go of the body with its last byte.
func (x *exchange) readerOf(body []byte) io.Reader {
	return readerFunc(func(p []byte) (int, error) {
		if len(body) == 0 {
			return 0, io.EOF
		}
		n := copy(p, body)
		body = body[n:]
		if len(body) == 0 {
			body = nil
			x.isBodySent.Store(true)
		}
		return n, nil
	})
}

type readerFunc func(p []byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// dropSentBody gives back a body's room once the response has begun. That may be a stream which lasts until the client has
// answered the server in another request, as in MCP's elicitation.
func (x *exchange) dropSentBody() {
	if x.isBodySent.Load() {
		x.wholeBody = nil
		x.share.shrinkBody(0)
	}
}

func (x *exchange) forward(ctx context.Context, header http.Header) {
	request := x.request.WithContext(ctx)
	request.Header = header
	request.Body = readCloser{Reader: x.body, Closer: x.request.Body}

	// An HTTP/2 server that retires a connection refuses the streams that crossed its GOAWAY, for the client to send again.
	if x.wholeBody != nil {
		request.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(x.readerOf(x.wholeBody)), nil }
	}
	x.share.tryFast(x.request)

	// Without this, net/http would not let an HTTP/1 response start before the request has ended. HTTP/2 needs no call.
	_ = http.NewResponseController(x.writer).EnableFullDuplex()

	proxy := httputil.ReverseProxy{
		Transport:      x.upstream.transportFor(x.request, x.settings, x.share.fast > 0),
		Rewrite:        func(r *httputil.ProxyRequest) { x.rewrite(r.Out) },
		ModifyResponse: x.modifyResponse,
		ErrorHandler:   func(_ http.ResponseWriter, _ *http.Request, err error) { x.fail(cmp.Or(ctx.Err(), err)) },
		BufferPool:     &x.buffer,
		ErrorLog:       silent,
	}
	proxy.ServeHTTP(&responseWriter{ResponseWriter: x.writer, exchange: x}, request)
}

// rewrite completes the request that the server gets. Its hop-by-hop headers have been removed.
func (x *exchange) rewrite(out *http.Request) {
	// The transport keeps connections by the URL's host, and sends the one in out.Host.
	out.URL.Host = "server"
	out.URL.User = nil
	out.URL.Scheme = "https"
	if x.ServerName == "" {
		out.URL.Scheme = "http"
	}

	// Opaque keeps the path's spelling, which net/url would change. It cannot start with two slashes, which no rule allows.
	out.URL.RawQuery = x.request.URL.RawQuery
	switch {
	case x.Forward != nil:
		out.URL.Opaque = "//" + cmp.Or(x.Forward.Authority, x.server.Name) + x.path
		if x.Forward.Authorization != "" {
			out.Header.Set("Proxy-Authorization", x.Forward.Authorization)
		}
	case !strings.HasPrefix(x.path, "//"):
		out.URL.Opaque = x.path
	}

	// A server that does not expect a body may read it as the next request, unless none may follow.
	takesBody := slices.Contains([]string{http.MethodPost, http.MethodPut, http.MethodPatch}, out.Method)
	out.Close = x.request.ProtoMajor == 1 && out.ContentLength != 0 && !takesBody

	// After any other upgrade, such as to h2c, requests would pass unseen. A server that is not asked goes on in HTTP/1.
	if !isWebSocket(out.Header) {
		out.Header.Del("Connection")
		out.Header.Del("Upgrade")
	}
	if x.readsResponse() {
		limitEncodings(out.Header)
	}
}
