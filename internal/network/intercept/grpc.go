package intercept

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// This file follows the messages of gRPC, and of the Connect protocol, which puts each in the same envelope.

const (
	// maxMessageSize bounds a compressed gRPC message, which must be decoded whole since its length comes first.
	maxMessageSize = 16 << 20
	// envelopeSize is that of a message's flags and length. The lowest flag says that the message is compressed.
	envelopeSize   = 5
	compressedFlag = 1
)

var errMessageTooLarge = fmt.Errorf("a compressed message is larger than %d MiB", maxMessageSize>>20)

func hasEnvelopes(header http.Header) bool {
	contentType := header.Get("Content-Type")
	isGRPC := strings.HasPrefix(contentType, "application/grpc") && !strings.HasPrefix(contentType, "application/grpc-web-text")
	return isGRPC || strings.HasPrefix(contentType, "application/connect+")
}

// messageCounter finds the ends of a stream's messages.
type messageCounter struct {
	// envelope has the part of the next message's envelope that has come, and unread is the rest of the current message.
	envelope []byte
	unread   int64
}

// advance takes the stream's next piece, and reports whether that ends where a message does.
func (c *messageCounter) advance(piece []byte) bool {
	for len(piece) > 0 {
		if c.unread > 0 {
			n := min(c.unread, int64(len(piece)))
			c.unread -= n
			piece = piece[n:]
			continue
		}
		c.envelope = append(c.envelope, piece[0])
		piece = piece[1:]
		if len(c.envelope) == envelopeSize {
			c.unread = int64(binary.BigEndian.Uint32(c.envelope[1:]))
			c.envelope = c.envelope[:0]
		}
	}
	return c.unread == 0 && len(c.envelope) == 0
}

// messageDecoder decompresses the messages of a gRPC stream.
type messageDecoder struct {
	source *bufio.Reader
	open   decoder
}

func (d *messageDecoder) next() ([]byte, error) {
	envelope := make([]byte, envelopeSize)
	if _, err := io.ReadFull(d.source, envelope); err != nil {
		return nil, err
	}
	wire := &io.LimitedReader{R: d.source, N: int64(binary.BigEndian.Uint32(envelope[1:]))}

	var content io.Reader = wire
	if envelope[0]&compressedFlag != 0 {
		content = &lazyReader{source: wire, open: d.open}
	}
	message := bytes.NewBuffer(envelope)
	length, err := message.ReadFrom(io.LimitReader(content, maxMessageSize+1))
	switch {
	case err != nil:
		return nil, err
	case length > maxMessageSize:
		return nil, errMessageTooLarge
	case wire.N > 0:
		return nil, io.ErrUnexpectedEOF
	}

	decoded := message.Bytes()
	decoded[0] &^= compressedFlag
	binary.BigEndian.PutUint32(decoded[1:], uint32(length)) //nolint:gosec // It is at most maxMessageSize.
	return decoded, nil
}
