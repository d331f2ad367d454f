package ipc

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"sync"
	"time"
)

const (
	// maxRequestSize is enough for the rules of the largest policy.
	maxRequestSize = 64 << 20
	// maxResponseSize bounds the memory that a compromised helper can make its caller use.
	maxResponseSize = 1 << 20
)

// response is the line that answers a request.
type response[Response any] struct {
	Result Response `json:",omitzero"`
	Error  string   `json:",omitempty"`
}

// Client makes calls to a running helper over a socket, one at a time. It is safe for concurrent use.
type Client[Request, Response any] struct {
	socket *os.File

	// mu is held for the whole of a call, and guards the fields below.
	mu     sync.Mutex
	reader *bufio.Reader
	// partial is the part of a response that was read before its call timed out.
	partial []byte
	// unanswered counts the requests whose responses have not been read.
	unanswered int
}

// NewClient takes ownership of a socket that supports deadlines.
func NewClient[Request, Response any](socket *os.File) *Client[Request, Response] {
	return &Client[Request, Response]{socket: socket, reader: bufio.NewReader(socket)}
}

// Call sends a request and waits for its response, until ctx's deadline if it has one. A request that timed out may
// still be carried out, and the next call skips its response.
func (c *Client[Request, Response]) Call(ctx context.Context, request Request) (Response, error) {
	var answer response[Response]
	line, err := json.Marshal(request)
	if err != nil {
		return answer.Result, err
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	deadline, _ := ctx.Deadline()
	if err := c.send(line, deadline); err != nil {
		return answer.Result, err
	}
	for c.unanswered > 0 {
		line, err = c.readLine()
		if err != nil {
			return answer.Result, err
		}
		c.unanswered--
	}

	if err := json.Unmarshal(line, &answer); err != nil {
		return answer.Result, err
	}
	if answer.Error != "" {
		return answer.Result, errors.New(answer.Error)
	}
	return answer.Result, nil
}

func (c *Client[Request, Response]) send(line []byte, deadline time.Time) error {
	if err := c.socket.SetDeadline(deadline); err != nil {
		return err
	}
	written, err := c.socket.Write(append(line, '\n'))
	if err == nil {
		c.unanswered++
	} else if written > 0 {
		c.Close() // The helper would take the next request for the rest of this one.
	}
	return err
}

func (c *Client[Request, Response]) readLine() ([]byte, error) {
	for len(c.partial) <= maxResponseSize {
		piece, err := c.reader.ReadSlice('\n')
		c.partial = append(c.partial, piece...)
		if err == nil {
			line := c.partial
			c.partial = nil
			return line, nil
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return nil, err
		}
	}
	return nil, bufio.ErrTooLong
}

// Close closes the socket, which fails the call in progress and all later ones.
func (c *Client[Request, Response]) Close() {
	_ = c.socket.Close()
}

// Serve answers a Client's calls, in order. It always returns an error, which is io.EOF once the client has gone.
func Serve[Request, Response any](socket io.ReadWriter, handle func(Request) (Response, error)) error {
	lines := bufio.NewScanner(socket)
	lines.Buffer(nil, maxRequestSize)
	for lines.Scan() {
		var request Request
		var answer response[Response]
		err := json.Unmarshal(lines.Bytes(), &request)
		if err == nil {
			answer.Result, err = handle(request)
		}
		if err != nil {
			answer.Error = err.Error()
		}
		if err := json.NewEncoder(socket).Encode(answer); err != nil {
			return err
		}
	}
	return cmp.Or(lines.Err(), io.EOF)
}
