package intercept

import (
	"cmp"
	"context"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/bulkhead-runtime/bulkhead/internal/network/mcp"
)

// The proxy counts toward its sandbox's memory limit, and the sandbox ends if the OOM killer picks the proxy. This file keeps
// what the requests in progress can make it hold to a half of that limit.

const (
	// assumedLimit is for a sandbox that has none.
	assumedLimit = 8 << 30

	// smallWindow is HTTP/2's initial one. Each stream's window can fill up with data that its receiver does not take.
	smallWindow = 64 << 10
	maxWindow   = 4 << 20

	// A response holds its buffer for as long as it is open. Only a download gets the large one, which makes HTTP/2 fast.
	smallBufferSize = 16 << 10
	largeBufferSize = 128 << 10

	// requestCost is a small window, a small buffer, and the goroutines and headers of one request.
	requestCost = 128 << 10
)

// memory shares out the proxy's memory, in bytes.
type memory struct {
	// requests has a share for each request in progress. One that finds none waits.
	requests *semaphore.Weighted
	// fast has the large windows and buffers. A request that finds none is slower over a long path, but does not wait.
	fast *semaphore.Weighted
	// bodies has the bodies of requests that are read whole.
	bodies *semaphore.Weighted

	// downloadWindow is the large window toward a server. uploadWindow is the window toward the client, whose path is short.
	downloadWindow, uploadWindow int
}

func newMemory(limit int64) *memory {
	limit = cmp.Or(limit, assumedLimit)
	return &memory{
		requests:       semaphore.NewWeighted(max(limit/4, requestCost)),
		fast:           semaphore.NewWeighted(limit / 8),
		bodies:         semaphore.NewWeighted(max(limit/8, mcp.MaxRequestSize+1)),
		downloadWindow: int(min(max(limit/64, smallWindow), maxWindow)),
		uploadWindow:   int(min(max(limit/1024, smallWindow), maxWindow)),
	}
}

// share is the memory that one request has. Only its handler's goroutine uses it.
type share struct {
	*memory
	request, fast, body int64
}

// begin waits for a request's turn.
func (s *share) begin(ctx context.Context) error {
	if err := s.requests.Acquire(ctx, requestCost); err != nil {
		return err
	}
	s.request = requestCost
	return nil
}

// tryFast takes a large buffer, and a large window for HTTP/2, if they are free.
func (s *share) tryFast(request *http.Request) {
	size := int64(largeBufferSize)
	if request.ProtoMajor == 2 {
		size += int64(s.downloadWindow)
	}
	if s.memory.fast.TryAcquire(size) {
		s.fast = size
	}
}

// awaitBody waits for room for a body.
func (s *share) awaitBody(ctx context.Context, size int64) error {
	if err := s.bodies.Acquire(ctx, size); err != nil {
		return err
	}
	s.body = size
	return nil
}

// tryBody takes room for a body, and reports whether it was free.
func (s *share) tryBody(size int64) bool {
	if !s.bodies.TryAcquire(size) {
		return false
	}
	s.body = size
	return true
}

// shrinkBody gives back the room beyond size.
func (s *share) shrinkBody(size int64) {
	size = min(size, s.body)
	s.bodies.Release(s.body - size)
	s.body = size
}

func (s *share) release() {
	s.requests.Release(s.request)
	s.memory.fast.Release(s.fast)
	s.bodies.Release(s.body)
}

var (
	smallBuffers = sync.Pool{New: func() any { return new([smallBufferSize]byte) }}
	largeBuffers = sync.Pool{New: func() any { return new([largeBufferSize]byte) }}
)

// responseBuffer is the httputil.BufferPool of one exchange.
type responseBuffer struct {
	isLarge bool
}

// isDownload reports whether a response may be large, and is not a stream that is mostly idle.
func isDownload(response *http.Response) bool {
	isStream := strings.HasPrefix(response.Header.Get("Content-Type"), "text/event-stream") || hasEnvelopes(response.Header)
	return response.ContentLength > largeBufferSize || (response.ContentLength == unknownLength && !isStream)
}

func (b *responseBuffer) Get() []byte {
	if b.isLarge {
		return largeBuffers.Get().(*[largeBufferSize]byte)[:]
	}
	return smallBuffers.Get().(*[smallBufferSize]byte)[:]
}

func (b *responseBuffer) Put(buffer []byte) {
	if b.isLarge {
		largeBuffers.Put((*[largeBufferSize]byte)(buffer))
	} else {
		smallBuffers.Put((*[smallBufferSize]byte)(buffer))
	}
}
