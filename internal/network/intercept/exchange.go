package intercept

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/httprule"
	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

const (
	// halfCloseGrace is how long an HTTP/1 request goes on after the client's FIN. Most often the client has given up, but
	// one such as netcat has only finished sending.
	halfCloseGrace = time.Second

	drainTimeout    = time.Second
	maxDrainedBytes = 16 << 20
)

// The error types in the Proxy-Status header (RFC 9209), by which a program can tell bulkhead's answer from a server's.
const (
	errorDenied      = "http_request_denied"
	errorUnavailable = "destination_unavailable"
)

// exchange is one request and its response.
type exchange struct {
	*session
	writer http.ResponseWriter
	// request is as the client sent it, and is never changed.
	request *http.Request
	server  egress.Target
	path    string
	// body has the whole of the request's body, even if some has been read ahead.
	body   io.Reader
	cancel context.CancelFunc

	// tools is set if the server has mcp_tools.
	tools *toolRequest

	// Interceptor.admit sets these. credentials has those whose values go into the request.
	settings    *settings
	verdict     httprule.Verdict
	credentials []credential

	// masks is nil unless the server is one of a secret's hosts.
	masks  *scrub.Set
	buffer responseBuffer
}

// ServeHTTP takes a request through each step.
func (s *session) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	s.unanswered.Store(false)
	x := &exchange{session: s, writer: w, request: request, path: pathOf(request)}
	x.server, _ = serverOf(request, s.Port)
	x.server.Name = cmp.Or(s.ServerName, x.server.Name)

	ctx, cancel := x.newContext()
	defer cancel()
	x.cancel = cancel

	x.verdict = x.checkTarget()
	x.body = x.readAhead()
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

// readAhead reads the body if the rules need it, and returns a reader that has all of it.
func (x *exchange) readAhead() io.Reader {
	s := x.Interceptor.settings()
	var body io.Reader = x.request.Body
	rules, _ := httprule.For(s.HTTP, x.server)
	if x.verdict.Allowed && rules.LimitsTools() {
		x.tools, body = readToolRequest(x.request)
	}
	return x.watchForPlaceholders(s, body)
}

func (x *exchange) forward(ctx context.Context, header http.Header) {
	request := x.request.WithContext(ctx)
	request.Header = header
	request.Body = readCloser{Reader: x.body, Closer: x.request.Body}

	// Without this, net/http would not let an HTTP/1 response start before the request has ended. HTTP/2 needs no call.
	_ = http.NewResponseController(x.writer).EnableFullDuplex()

	proxy := httputil.ReverseProxy{
		Transport:      x.upstream.transportFor(x.request),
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

// refuse answers a request that x.verdict does not allow.
func (x *exchange) refuse() {
	if x.tools != nil && x.verdict.Rule == httprule.RuleTools {
		x.refuseToolRequest()
		return
	}
	x.answer(http.StatusForbidden, "text/plain", []byte(x.explanation()+"\n"))
}

func (x *exchange) explanation() string {
	return "bulkhead: the policy does not allow this request to " + x.server.NameEntry() + ": " + x.verdict.Reason
}

// answer responds in the server's place to a request that is denied.
func (x *exchange) answer(status int, contentType string, body []byte) {
	record := x.describe(network.Blocked)
	record.Status = status
	record.Rule = x.verdict.Rule
	record.Detail = x.verdict.Reason
	x.config.Report(record)
	x.drainBody()
	x.write(status, errorDenied, contentType, body)
}

func (x *exchange) write(status int, errorType, contentType string, body []byte) {
	header := x.writer.Header()
	clear(header)
	header.Set("Proxy-Status", "bulkhead; error="+errorType)
	header.Set("Content-Type", contentType)
	header.Set("Content-Length", strconv.Itoa(len(body)))
	x.writer.WriteHeader(status)
	_, _ = x.writer.Write(body)
	_ = http.NewResponseController(x.writer).Flush()
}

// drainBody reads some more of a request that will not be forwarded. net/http resets the stream or the connection if a body is
// left unread, and clients such as curl then report that in place of the response.
func (x *exchange) drainBody() {
	if x.request.ContentLength == 0 || x.request.Header.Get("Expect") != "" {
		return
	}
	controller := http.NewResponseController(x.writer)
	_ = controller.SetReadDeadline(time.Now().Add(drainTimeout))
	_, _ = io.CopyN(io.Discard, x.body, maxDrainedBytes)
}

// fail ends a request that was admitted, and that has no response to pass on.
func (x *exchange) fail(err error) {
	// Any other error is net/http's, and may quote the response.
	reason := "the server closed the connection, or did not answer in valid HTTP"
	_, isConnect := errors.AsType[*connectError](err)
	_, isResponse := errors.AsType[*responseError](err)
	unreadable, isSecret := errors.AsType[*secretError](err)
	isOurs := isConnect || isResponse || isSecret
	isCancelled := errors.Is(err, context.Canceled)
	switch {
	case isOurs:
		reason = truncate(err.Error())
	case isCancelled:
		reason = "the workload gave up, or the rules changed, before the server answered"
	}

	record := x.describeAdmitted()
	record.Action = network.Failed
	record.Detail = reason
	if isConnect || isSecret {
		record.Secrets = nil
	}
	if isSecret {
		record.Detail += ": " + unreadable.cause.Error()
	}

	// HTTP/1 clients retry when a kept connection is closed under them, and not when they are given an error.
	if isCancelled || (!isOurs && x.request.ProtoMajor == 1) {
		x.config.Report(record)
		panic(http.ErrAbortHandler)
	}
	record.Status = http.StatusBadGateway
	x.config.Report(record)
	if isConnect || isSecret {
		x.drainBody() // Otherwise the transport may still be reading it.
	}
	text := "bulkhead: the request to " + x.server.NameEntry() + " failed: " + reason + "\n"
	x.write(http.StatusBadGateway, errorUnavailable, "text/plain", []byte(text))
}

// describe returns the request's audit record, without its outcome.
func (x *exchange) describe(action string) network.Exchange {
	record := network.Exchange{
		Action: action,
		Method: truncate(x.request.Method),
		Host:   truncate(x.server.Name),
		Port:   x.Port,
		Path:   truncate(x.values.masks().MaskString(x.path)),
	}
	if x.tools != nil {
		const maxTools = 8
		for _, tool := range x.tools.Tools[:min(len(x.tools.Tools), maxTools)] {
			record.Tools = append(record.Tools, truncate(tool))
		}
	}
	return record
}

// describeAdmitted returns the record of a request that has been let pass, without its status.
func (x *exchange) describeAdmitted() network.Exchange {
	record := x.describe(network.Allowed)
	record.Rule = x.verdict.Rule
	record.Detail = x.unreplacedNote()
	if !x.verdict.Allowed {
		record.Action = network.WouldBlock
		record.Detail = x.verdict.Reason
	}
	for _, c := range x.credentials {
		if !slices.Contains(record.Secrets, c.Env) {
			record.Secrets = append(record.Secrets, c.Env)
		}
	}
	return record
}

// truncate bounds a text that the workload or the server has chosen, so that a record always fits in a report.
func truncate(text string) string {
	const maxLength = 512
	if len(text) <= maxLength {
		return text
	}
	return strings.ToValidUTF8(text[:maxLength], "") + "..."
}
