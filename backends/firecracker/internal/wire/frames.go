package wire

import (
	"encoding/binary"
	"fmt"
	"io"
)

// A stream starts with its Key, and then carries frames: a tag, a length and
// that many bytes. It has its own sign for the end because vsock has no
// half-close, and a reset can overtake data.

// HeaderSize is the room that a frame's buffer must leave before the payload.
const HeaderSize = 8

// The tags of a stdio stream. On a file stream, the tag is a share's index.
const (
	Data uint32 = iota
	// Flushed follows all that a process wrote before it ended.
	Flushed
	End
)

// The largest payloads.
const (
	MaxData = 64 << 10
	// MaxFileIO is the size of one read or write. A FUSE message is a little more.
	MaxFileIO      = 128 << 10
	MaxFileMessage = MaxFileIO + 4096
)

// WriteKey starts a stream.
func WriteKey(w io.Writer, key Key) error { return binary.Write(w, binary.LittleEndian, key) }

// ReadKey reads the start of a stream.
func ReadKey(r io.Reader) (key Key, err error) {
	err = binary.Read(r, binary.LittleEndian, &key)
	return key, err
}

// WriteFrame sends the size bytes that follow the header's room in buf.
func WriteFrame(w io.Writer, tag uint32, buf []byte, size int) error {
	binary.LittleEndian.PutUint32(buf, tag)
	binary.LittleEndian.PutUint32(buf[4:], uint32(size)) //nolint:gosec // It fits in buf.
	_, err := w.Write(buf[:HeaderSize+size])
	return err
}

// ReadFrame reads a frame into buf, after the header's room. One that does not fit is an error.
func ReadFrame(r io.Reader, buf []byte) (tag uint32, payload []byte, err error) {
	if _, err := io.ReadFull(r, buf[:HeaderSize]); err != nil {
		return 0, nil, err
	}
	size := int64(binary.LittleEndian.Uint32(buf[4:]))
	if size > int64(len(buf)-HeaderSize) {
		return 0, nil, fmt.Errorf("a frame of %d bytes is too large", size)
	}
	payload = buf[HeaderSize : HeaderSize+size]
	_, err = io.ReadFull(r, payload)
	return binary.LittleEndian.Uint32(buf), payload, err
}

// Send sends what r gives as Data, until that fails. It returns r's error, or the stream's.
func Send(stream io.Writer, r io.Reader) error {
	buf := make([]byte, HeaderSize+MaxData)
	for {
		n, err := r.Read(buf[HeaderSize:])
		if n > 0 {
			if err := WriteFrame(stream, Data, buf, n); err != nil {
				return err
			}
		}
		if err != nil {
			return err
		}
	}
}

// Mark sends a frame that is only a tag.
func Mark(stream io.Writer, tag uint32) error {
	return WriteFrame(stream, tag, make([]byte, HeaderSize), 0)
}

// Receive writes a stream's Data to w until the stream ends, and calls flushed at that mark.
func Receive(w io.Writer, stream io.Reader, flushed func()) {
	for buf := make([]byte, HeaderSize+MaxData); ; {
		tag, payload, err := ReadFrame(stream, buf)
		switch {
		case err == nil && tag == Data:
			_, err = w.Write(payload)
		case err == nil && tag == Flushed:
			flushed()
		default:
			return
		}
		if err != nil {
			return
		}
	}
}
