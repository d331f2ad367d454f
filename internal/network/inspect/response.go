package inspect

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

// maxPipelinedRequests bounds the requests that wait for a response. Beyond it, responses are no longer followed.
const maxPipelinedRequests = 1024

var (
	// errNotHTTP means that it is not known where the next response starts.
	errNotHTTP = errors.New("the server's stream cannot be followed")
	// errNoMoreResponses means that the rest of the stream belongs to the last response.
	errNoMoreResponses = errors.New("no response follows")
)

// Download forwards what the server sends. It follows the responses to HTTP/1 requests, to learn whether the server has
// agreed to an upgrade or a tunnel. Its results are those of Upload, but never a Refusal.
//
// It holds nothing back, unless the other end is a ForwardProxy that is being sent credentials.
func (c *Connection) Download(pipe Pipe) error {
	defer c.requests.abandon()
	d := &download{Connection: c, in: stream{pipe: pipe}}
	d.hidesErrors = c.Forward != nil && c.Forward.Authorization != ""
	for {
		d.in.eager = !d.hidesErrors
		err := d.forwardResponse()
		_, malformed := errors.AsType[*Refusal](err)
		isLost := malformed || errors.Is(err, errNotHTTP)
		switch {
		case isLost && d.hidesErrors:
			return errNotHTTP
		case isLost || errors.Is(err, errNoMoreResponses):
			return d.in.forwardAll()
		case err != nil:
			return err
		}
	}
}

// download is the state of the server's stream.
type download struct {
	*Connection
	in stream
	// hidesErrors is whether the pages of a ForwardProxy's own errors are kept from the client.
	hidesErrors bool
}

func (d *download) forwardResponse() error {
	if _, err := d.in.peek(1); err != nil {
		return err
	}
	request := d.requests.oldest()
	if request == nil {
		return errNotHTTP
	}

	head, err := d.in.peekHeaders()
	if err != nil {
		return err
	}
	reader := bufio.NewReaderSize(bytes.NewReader(head), len(head))
	response, err := http.ReadResponse(reader, &http.Request{Method: request.method}) //nolint:bodyclose // It has none.
	if err != nil {
		return errNotHTTP
	}
	if d.hidesErrors && mayBeFromProxy(response) {
		return cmp.Or(d.in.replace(len(head), withoutPage(response)), io.EOF)
	}
	d.in.accept(len(head))

	switched := request.maySwitch && response.StatusCode == http.StatusSwitchingProtocols
	if request.method == http.MethodConnect {
		switched = response.StatusCode/100 == 2
	}
	switch {
	case switched:
		d.hidesErrors = false
	case response.StatusCode/100 == 1:
		return nil // The final response follows.
	default:
		if err := passBody(&d.in, response); err != nil {
			return err
		}
	}

	if err := d.in.flush(); err != nil {
		return err
	}
	d.requests.complete(request, switched)
	return nil
}

func passBody(in *stream, response *http.Response) error {
	switch {
	case response.Body == http.NoBody:
		return nil
	case len(response.TransferEncoding) > 0:
		return in.passChunks()
	case response.ContentLength >= 0:
		return in.pass(response.ContentLength)
	default:
		return errNoMoreResponses // The body ends when the connection does.
	}
}

// request is an HTTP/1 request that has been forwarded.
type request struct {
	method string
	// maySwitch is whether it asks for an upgrade or a tunnel.
	maySwitch bool

	// done is closed when the fields below are final.
	done chan struct{}
	// answered is whether its whole response has been forwarded, and switched is whether that agreed to switch.
	answered, switched bool
}

func (r *request) awaitSwitch() bool {
	<-r.done
	return r.switched
}

// completesWithin reports whether the whole response is forwarded in time. It accepts a nil receiver.
func (r *request) completesWithin(timeout time.Duration) bool {
	if r == nil {
		return true
	}
	select {
	case <-r.done:
		return r.answered
	case <-time.After(timeout):
		return false
	}
}

// requestQueue has the requests that wait for their responses, oldest first.
type requestQueue struct {
	mu      sync.Mutex
	waiting []*request
	// abandoned is set once responses are no longer followed. No later request can switch protocols.
	abandoned bool
}

func (q *requestQueue) add(parsed *http.Request) *request {
	r := &request{
		method:    parsed.Method,
		maySwitch: parsed.Method == http.MethodConnect || parsed.Header.Get("Upgrade") != "",
		done:      make(chan struct{}),
	}

	q.mu.Lock()
	q.waiting = append(q.waiting, r)
	giveUp := q.abandoned || len(q.waiting) > maxPipelinedRequests
	q.mu.Unlock()

	if giveUp {
		q.abandon()
	}
	return r
}

// oldest returns nil if no request is waiting.
func (q *requestQueue) oldest() *request {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		return nil
	}
	return q.waiting[0]
}

// complete removes the oldest request.
func (q *requestQueue) complete(r *request, switched bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.abandoned {
		return
	}
	q.waiting = q.waiting[1:]
	r.answered = true
	r.switched = switched
	close(r.done)
}

func (q *requestQueue) abandon() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.abandoned = true
	for _, r := range q.waiting {
		close(r.done)
	}
	q.waiting = nil
}
