package inspect

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"time"
)

const (
	// maxHeldBytes bounds the data that is kept for parsing: a ClientHello, or the headers of one HTTP message.
	maxHeldBytes = 64 << 10
	// holdTimeout is how long a client may stay silent while data of its is held back from the server.
	holdTimeout = 30 * time.Second
)

// stream parses one direction of a connection, and forwards what has been parsed.
//
// It holds no buffer while it waits with nothing to parse, so an idle connection costs no memory here.
type stream struct {
	pipe Pipe
	// data has what was read from the pipe. The first parsed bytes may be forwarded, and the first sent have been.
	data         []byte
	parsed, sent int
	// eager makes flush forward the bytes that have not been parsed too.
	eager bool
	// holdTimeout applies to each wait while bytes are held back.
	holdTimeout time.Duration
}

// unparsed is valid until the next call that reads or forwards.
func (s *stream) unparsed() []byte {
	return s.data[s.parsed:]
}

// more reads at least one more byte. It first forwards what it can, since the sender may be waiting for an answer.
func (s *stream) more() error {
	if err := s.flush(); err != nil {
		return err
	}
	if len(s.data) >= maxHeldBytes {
		return unnamed(fmt.Sprintf("its headers are larger than the limit of %d KiB", maxHeldBytes>>10))
	}

	var timeout time.Duration
	if s.sent < len(s.data) {
		timeout = s.holdTimeout
	}
	var err error
	s.data, err = s.pipe.Fill(s.data, timeout)
	if errors.Is(err, io.EOF) && s.sent < len(s.data) {
		return io.ErrUnexpectedEOF // The receiver must not take what it has got for the whole stream.
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return unnamed(fmt.Sprintf("it stopped for %s in the middle of a ClientHello or of HTTP headers", timeout))
	}
	return err
}

// peek returns the next n bytes.
func (s *stream) peek(n int) ([]byte, error) {
	for len(s.unparsed()) < n {
		if err := s.more(); err != nil {
			return nil, err
		}
	}
	return s.unparsed()[:n], nil
}

// peekLineAt returns the line that starts at an offset in the unparsed bytes, with its newline.
func (s *stream) peekLineAt(offset int) ([]byte, error) {
	for searched := offset; ; {
		data := s.unparsed()
		if i := bytes.IndexByte(data[searched:], '\n'); i >= 0 {
			return data[offset : searched+i+1], nil
		}
		searched = len(data)
		if err := s.more(); err != nil {
			return nil, err
		}
	}
}

// peekHeaders returns the lines up to and including the first empty one.
func (s *stream) peekHeaders() ([]byte, error) {
	for length := 0; ; {
		line, err := s.peekLineAt(length)
		if err != nil {
			return nil, err
		}
		length += len(line)
		if string(line) == "\r\n" || string(line) == "\n" {
			return s.unparsed()[:length], nil
		}
	}
}

// accept lets the next n bytes, which have been read, be forwarded.
func (s *stream) accept(n int) {
	s.parsed += n
}

// pass forwards the next n bytes without looking at them.
func (s *stream) pass(n int64) error {
	buffered := min(n, int64(len(s.unparsed())))
	s.accept(int(buffered))
	if buffered == n {
		return nil
	}
	if err := s.flush(); err != nil {
		return err
	}
	return s.pipe.Copy(n - buffered)
}

// replace forwards other bytes in place of the next n, which have been read and not sent.
func (s *stream) replace(n int, replacement []byte) error {
	if err := s.flush(); err != nil {
		return err
	}
	s.parsed = n
	s.sent = n
	return s.pipe.Write(replacement)
}

// forwardAll forwards everything that has been read.
func (s *stream) forwardAll() error {
	s.parsed = len(s.data)
	return s.flush()
}

// flush forwards what may be forwarded, and drops what has been parsed.
func (s *stream) flush() error {
	end := s.parsed
	if s.eager {
		end = len(s.data)
	}
	if end > s.sent {
		if err := s.pipe.Write(s.data[s.sent:end]); err != nil {
			return err
		}
		s.sent = end
	}

	s.data = s.unparsed()
	s.sent -= s.parsed
	s.parsed = 0
	if len(s.data) == 0 {
		s.data = nil
	}
	return nil
}
