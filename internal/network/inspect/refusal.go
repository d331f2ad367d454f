package inspect

import (
	"fmt"
	"time"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// replyTimeout is how long a refusal waits for the responses to earlier requests.
const replyTimeout = time.Second

// Refusal means that a connection must end.
type Refusal struct {
	// Reason is for the audit log. It has nothing of the client's in it.
	Reason string
	// Claim is what was not allowed. It is nil if the stream named no server, or could not be parsed.
	Claim *Claim
	// Reply tells the client of the refusal in its own protocol. It is nil if there is no room for that.
	Reply []byte
}

func (r *Refusal) Error() string { return r.Reason }

func unnamed(reason string) *Refusal {
	return &Refusal{Reason: reason}
}

// explanation is the text that the client is given.
func (r *Refusal) explanation() string {
	if r.Claim != nil && policy.IsHostName(r.Claim.Host) {
		return fmt.Sprintf("bulkhead: the egress policy does not allow %s:%d", r.Claim.Host, r.Claim.Port)
	}
	return "bulkhead: the egress policy blocked this request: " + r.Reason
}

// withTLSAlert adds a record with the fatal alert access_denied.
func (r *Refusal) withTLSAlert() *Refusal {
	r.Reply = []byte("\x15\x03\x03\x00\x02\x02\x31")
	return r
}

// proxyStatus is the value of the Proxy-Status header (RFC 9209), by which a program can tell the refusal from a server's.
const proxyStatus = "bulkhead; error=http_request_denied"

// withHTTPResponse adds a 403 response. The status line has the cause too, since most clients show only that.
func (r *Refusal) withHTTPResponse() *Refusal {
	body := r.explanation() + "\n"
	r.Reply = fmt.Appendf(nil, "HTTP/1.1 403 Forbidden by bulkhead's egress policy\r\n"+
		"Proxy-Status: %s\r\n"+
		"Content-Type: text/plain\r\n"+
		"Content-Length: %d\r\n"+
		"Connection: close\r\n"+
		"\r\n%s", proxyStatus, len(body), body)
	return r
}
