package intercept

import (
	"net/http"
	"strings"
	"sync"
)

// A response holds its buffer for as long as it is open. So one that is mostly idle gets a small one, and only a download gets
// the large one that makes HTTP/2 fast.
const (
	smallBufferSize = 16 << 10
	largeBufferSize = 128 << 10
)

var (
	smallBuffers = sync.Pool{New: func() any { return new([smallBufferSize]byte) }}
	largeBuffers = sync.Pool{New: func() any { return new([largeBufferSize]byte) }}
)

// responseBuffer is the httputil.BufferPool of one exchange.
type responseBuffer struct {
	isLarge bool
}

// fit chooses the size. It must be called before Get.
func (b *responseBuffer) fit(response *http.Response) {
	contentType := response.Header.Get("Content-Type")
	isStream := strings.HasPrefix(contentType, "text/event-stream") || strings.HasPrefix(contentType, "application/grpc")
	b.isLarge = response.ContentLength > largeBufferSize || (response.ContentLength == unknownLength && !isStream)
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
