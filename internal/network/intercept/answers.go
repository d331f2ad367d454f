package intercept

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/httprule"
)

// This file has the responses that the proxy gives in the server's place.

const (
	drainTimeout    = time.Second
	maxDrainedBytes = 16 << 20
)

// The error types in the Proxy-Status header (RFC 9209), by which a program can tell bulkhead's answer from a server's.
const (
	errorDenied      = "http_request_denied"
	errorUnavailable = "destination_unavailable"
)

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
	if errorType == errorUnavailable {
		header.Set("Connection", "close") // The server may have moved. For HTTP/2, net/http sends GOAWAY.
	}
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
