package inspect

import (
	"bytes"
	"net/http"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	// http2PrefaceHead is the part of HTTP/2's preface that looks like a request.
	http2PrefaceHead  = "PRI * HTTP/2.0\r\n\r\n"
	frameHeaderLength = 9
	// initialTableSize is the size of HPACK's dynamic table until the server allows a larger one.
	initialTableSize = 4096
)

func malformedHTTP2() *Refusal { return unnamed("it is not valid HTTP/2") }

// forwardHTTP2 checks and forwards an HTTP/2 stream without TLS (h2c), as gRPC uses it. It always returns an error.
func (u *upload) forwardHTTP2() error {
	preface, err := u.in.peek(len(http2.ClientPreface))
	if err != nil {
		return err
	}
	if string(preface) != http2.ClientPreface {
		return malformedHTTP2()
	}
	u.in.accept(len(preface))

	decoder := hpack.NewDecoder(initialTableSize, nil)
	decoder.SetAllowedMaxDynamicTableSize(maxHeldBytes)
	decoder.SetMaxStringLength(maxHeldBytes)

	var lastStream uint32
	for {
		frame, err := u.peekFrameHeaderAt(0)
		if err != nil {
			return err
		}
		switch frame.Type { //nolint:exhaustive // No other frame has headers.
		case http2.FrameHeaders:
			err = u.forwardHeaderBlock(decoder, frame.StreamID, lastStream)
			lastStream = max(lastStream, frame.StreamID)
		case http2.FrameContinuation, http2.FramePushPromise:
			err = malformedHTTP2()
		default:
			err = u.in.pass(frameHeaderLength + int64(frame.Length))
		}
		if err != nil {
			return err
		}
	}
}

func (u *upload) peekFrameHeaderAt(offset int) (http2.FrameHeader, error) {
	data, err := u.in.peek(offset + frameHeaderLength)
	if err != nil {
		return http2.FrameHeader{}, err
	}
	return http2.ReadFrameHeader(bytes.NewReader(data[offset:]))
}

// forwardHeaderBlock holds back a HEADERS frame and its CONTINUATION frames until it has checked them.
func (u *upload) forwardHeaderBlock(decoder *hpack.Decoder, stream, lastStream uint32) error {
	frames, err := u.peekHeaderBlock()
	if err != nil {
		return err
	}

	// A block on an earlier stream has trailers, which name no server.
	refusal := u.checkHeaderBlock(decoder, frames, stream > lastStream)
	if refusal == nil {
		u.in.accept(len(frames))
		return nil
	}
	// Once a request has passed, the server may be in the middle of a frame.
	if lastStream == 0 {
		refusal.Reply = http2Response(stream, refusal.explanation())
	}
	return refusal
}

func (u *upload) peekHeaderBlock() ([]byte, error) {
	for length := 0; ; {
		frame, err := u.peekFrameHeaderAt(length)
		if err != nil {
			return nil, err
		}
		length += frameHeaderLength + int(frame.Length)
		if frame.Flags.Has(http2.FlagHeadersEndHeaders) {
			return u.in.peek(length)
		}
	}
}

func (u *upload) checkHeaderBlock(decoder *hpack.Decoder, frames []byte, isRequest bool) *Refusal {
	framer := http2.NewFramer(nil, bytes.NewReader(frames))
	framer.ReadMetaHeaders = decoder
	framer.MaxHeaderListSize = 4 * maxHeldBytes
	frame, err := framer.ReadFrame()
	block, ok := frame.(*http2.MetaHeadersFrame)
	if err != nil || !ok || block.Truncated {
		return malformedHTTP2()
	}

	// With :protocol, CONNECT starts a WebSocket (RFC 8441). Without it, it opens a tunnel that could not be inspected.
	if strings.EqualFold(block.PseudoValue("method"), http.MethodConnect) && block.PseudoValue("protocol") == "" {
		return unnamed("a name does not allow CONNECT over HTTP/2")
	}

	named := false
	for _, field := range block.Fields {
		if field.Name != ":authority" && field.Name != "host" {
			continue
		}
		named = true
		if claim := u.claim(hostname(field.Value)); !u.Allows(claim) {
			return &Refusal{Reason: "the authority in HTTP/2 is not allowed", Claim: &claim}
		}
	}
	if isRequest && !named {
		return unnamed("its HTTP/2 request has no authority")
	}
	return nil
}

// http2Response returns a 403 response that gRPC reads as PERMISSION_DENIED, and the end of the connection.
func http2Response(stream uint32, explanation string) []byte {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for _, field := range []hpack.HeaderField{
		{Name: ":status", Value: "403"},
		{Name: "proxy-status", Value: proxyStatus},
		{Name: "content-type", Value: "application/grpc"},
		{Name: "grpc-status", Value: "7"},
		{Name: "grpc-message", Value: explanation},
	} {
		_ = encoder.WriteField(field) // Writing to a bytes.Buffer cannot fail.
	}

	// SETTINGS must be the first frame that the client gets, and the server may not have sent its own yet.
	var frames bytes.Buffer
	framer := http2.NewFramer(&frames, nil)
	_ = framer.WriteSettings()
	_ = framer.WriteHeaders(http2.HeadersFrameParam{
		StreamID:      stream,
		BlockFragment: block.Bytes(),
		EndStream:     true,
		EndHeaders:    true,
	})
	_ = framer.WriteGoAway(stream, http2.ErrCodeNo, []byte(explanation))
	return frames.Bytes()
}
