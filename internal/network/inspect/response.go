package inspect

import (
	"bufio"
	"bytes"
	"errors"
	"net/http"
	"sync"
	"time"
)

// maxPipelinedRequests bounds the requests that wait for a response. Beyond it, responses are no longer followed.
const maxPipelinedRequests = 1024

// errNotHTTP means that it is not known where the next response starts.
var errNotHTTP = errors.New("the server's stream cannot be followed")

// Download forwards what the server sends, and never holds any of it back. It follows the responses to HTTP/1 requests,
// to learn whether the server has agreed to an upgrade or a tunnel. Its results are those of Upload, but never a Refusal.
func (c *Connection) Download(pipe Pipe) error {
	defer c.requests.abandon()
	in := &stream{pipe: pipe, eager: true}
	for {
		err := c.forwardResponse(in)
		if _, malformed := errors.AsType[*Refusal](err); malformed || errors.Is(err, errNotHTTP) {
			return in.forwardAll()
		}
		if err != nil {
			return err
		}
	}
}

func (c *Connection) forwardResponse(in *stream) error {
	if _, err := in.peek(1); err != nil {
		return err
	}
	request := c.requests.oldest()
	if request == nil {
		return errNotHTTP
	}

	head, err := in.peekHeaders()
	if err != nil {
		return err
	}
	reader := bufio.NewReaderSize(bytes.NewReader(head), len(head))
	response, err := http.ReadResponse(reader, &http.Request{Method: request.method}) //nolint:bodyclose // It has none.
	if err != nil {
		return errNotHTTP
	}
	in.accept(len(head))

	switched := request.maySwitch && response.StatusCode == http.StatusSwitchingProtocols
	if request.method == http.MethodConnect {
		switched = response.StatusCode/100 == 2
	}
	if !switched && response.StatusCode/100 == 1 {
		return nil // The final response follows.
	}

	if !switched {
		if err := passBody(in, response); err != nil {
			return err
		}
	}
	if err := in.flush(); err != nil {
		return err
	}
	c.requests.complete(request, switched)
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
		return errNotHTTP // The body ends when the connection does.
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
