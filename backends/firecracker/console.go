package firecracker

import (
	"cmp"
	"io"
	"os"
	"strings"
	"sync"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// console keeps the last output of the guest's serial console, Firecracker and the file servers, for error messages.
type console struct {
	// readers is done when every writer from newWriter has been closed, and read to its end.
	readers sync.WaitGroup

	mu   sync.Mutex
	tail []byte
}

// newWriter returns a pipe to the console, for a process's stdout and stderr. The caller must close it.
func (c *console) newWriter() (*os.File, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	c.readers.Go(func() {
		defer reader.Close()
		_, _ = io.Copy(c, reader)
	})
	return writer, nil
}

func (c *console) Write(p []byte) (int, error) {
	const maxSize = 8192
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tail = append(c.tail, p...)
	c.tail = c.tail[max(0, len(c.tail)-maxSize):]
	return len(p), nil
}

// String returns the end of the output as one line. It leaves out the registers and the call trace that follow a kernel
// panic, which would push the panic's cause out of that line.
func (c *console) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	text := string(c.tail)
	if start := strings.Index(text, "Kernel panic"); start >= 0 {
		panicLine, _, _ := strings.Cut(text[start:], "\n")
		text = text[:start] + panicLine
	}
	return cmp.Or(protocol.Sanitize(text), "nothing")
}
