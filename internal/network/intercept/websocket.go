package intercept

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"net/http"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

// The parts of a WebSocket frame's first two bytes (RFC 6455, section 5.2).
const (
	finalBit     = 0x80
	reservedBits = 0x70
	controlBit   = 0x08
	opcodeBits   = 0x0f
	maskedBit    = 0x80

	maxShortLength = 125
	length16       = 126
	length64       = 127
)

var errWebSocketFrame = errors.New("the server sent a WebSocket frame that is compressed, masked or malformed")

func isWebSocket(header http.Header) bool {
	return strings.EqualFold(header.Get("Upgrade"), "websocket")
}

// filterUpgrade masks what the server sends on a WebSocket.
func (x *exchange) filterUpgrade(response *http.Response) error {
	conn, isUpgraded := response.Body.(io.ReadWriteCloser)
	if !isUpgraded || !isWebSocket(response.Header) || !isWebSocket(response.Request.Header) {
		return &responseError{errors.New("the server switched to a protocol that it was not asked for")}
	}
	// The status line is written as it is here, and a server can put any text in it.
	response.Status = ""
	if x.masks != nil {
		frames := &frameMasker{source: bufio.NewReader(conn), masks: x.masks, masker: scrub.NewMasker(x.masks)}
		response.Body = &maskedWebSocket{ReadWriteCloser: conn, frames: pieceReader{next: frames.next}}
	}
	return nil
}

type maskedWebSocket struct {
	io.ReadWriteCloser
	frames pieceReader
}

func (s *maskedWebSocket) Read(p []byte) (int, error) { return s.frames.Read(p) }
func (s *maskedWebSocket) CloseWrite() error          { return closeWrite(s.ReadWriteCloser) }

// frameMasker masks the messages in a server's frames.
//
// A message in one frame keeps that frame. One in several is cut anew, which the protocol lets an intermediary do, because the
// end of a fragment may have to be held back.
type frameMasker struct {
	source *bufio.Reader
	masks  func() *scrub.Set
	// masker has the state of the current message.
	masker *scrub.Masker

	// flags is the first byte of the current frame, and unread the length of the rest of its payload.
	flags  byte
	unread uint64
	// isWhole is whether the frame has a whole message. Its header has then been passed on.
	isWhole bool
}

func (m *frameMasker) next() ([]byte, error) {
	var header []byte
	if m.unread == 0 {
		if err := m.readHeader(); err != nil {
			return nil, err
		}
		if m.flags&controlBit != 0 {
			return m.controlFrame()
		}
		m.isWhole = m.flags&finalBit != 0 && m.flags&opcodeBits != 0
		if m.isWhole {
			header = frameHeader(m.flags, m.unread)
		}
	}

	payload, err := m.readPayload()
	if err != nil {
		return nil, err
	}
	payload = m.masker.Next(payload)
	endsMessage := m.unread == 0 && m.flags&finalBit != 0
	if endsMessage {
		payload = append(payload, m.masker.Flush()...)
	}

	if !m.isWhole {
		flags := m.flags & opcodeBits
		if endsMessage {
			flags |= finalBit
		}
		header = frameHeader(flags, uint64(len(payload)))
		m.flags &^= opcodeBits // What follows is a continuation.
	}
	return append(header, payload...), nil
}

func (m *frameMasker) readHeader() error {
	var start [2]byte
	if _, err := io.ReadFull(m.source, start[:]); err != nil {
		return err
	}
	if start[0]&reservedBits != 0 || start[1]&maskedBit != 0 {
		return errWebSocketFrame
	}
	m.flags = start[0]

	var length [8]byte
	var err error
	switch start[1] {
	case length16:
		_, err = io.ReadFull(m.source, length[6:])
	case length64:
		_, err = io.ReadFull(m.source, length[:])
	default:
		length[7] = start[1]
	}
	m.unread = binary.BigEndian.Uint64(length[:])
	return err
}

// controlFrame returns a ping, a pong or a close. It can come between the fragments of a message.
func (m *frameMasker) controlFrame() ([]byte, error) {
	if m.unread > maxShortLength {
		return nil, errWebSocketFrame
	}
	payload, err := m.readPayload()
	if err != nil {
		return nil, err
	}
	m.masks().Mask(payload)
	return append(frameHeader(m.flags, uint64(len(payload))), payload...), nil
}

// readPayload waits for the rest of the frame, or for a buffer's worth. A client can do nothing with less.
func (m *frameMasker) readPayload() ([]byte, error) {
	payload := make([]byte, min(m.unread, smallBufferSize))
	m.unread -= uint64(len(payload))
	_, err := io.ReadFull(m.source, payload)
	return payload, err
}

func frameHeader(flags byte, length uint64) []byte {
	switch {
	case length <= maxShortLength:
		return []byte{flags, byte(length)}
	case length <= math.MaxUint16:
		return binary.BigEndian.AppendUint16([]byte{flags, length16}, uint16(length))
	default:
		return binary.BigEndian.AppendUint64([]byte{flags, length64}, length)
	}
}
