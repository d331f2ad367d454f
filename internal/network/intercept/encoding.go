package intercept

import (
	"bufio"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
)

// This file keeps compression from hiding a value, or a list of tools, in a response. The client gets the response decoded.

// maxCodings bounds the decoders of one response.
const maxCodings = 2

var errUnknownCoding = errors.New("the server's response is compressed with something other than gzip or deflate, " +
	"which it was not asked for, so it cannot be checked")

// messageCodingHeaders name the compression of each message in gRPC and in the Connect protocol.
var messageCodingHeaders = []string{"Grpc-Encoding", "Connect-Content-Encoding"}

// limitEncodings asks the server only for what decode can read.
func limitEncodings(header http.Header) {
	// A range of a compressed body cannot be decoded.
	takesGzip := slices.Contains(codingsOf(header, "Accept-Encoding"), "gzip") && header.Get("Range") == ""
	switch {
	case takesGzip:
		header.Set("Accept-Encoding", "gzip")
	case header["Accept-Encoding"] != nil:
		header.Set("Accept-Encoding", "identity")
	}

	for _, name := range []string{"Grpc-Accept-Encoding", "Connect-Accept-Encoding"} {
		if header[name] != nil {
			header.Set(name, "identity")
		}
	}
	header.Del("Sec-Websocket-Extensions")
}

// codingsOf returns the codings that a header lists, in lower case and without identity.
func codingsOf(header http.Header, name string) []string {
	var codings []string
	for item := range strings.SplitSeq(strings.Join(header.Values(name), ","), ",") {
		coding, _, _ := strings.Cut(item, ";")
		if coding = strings.ToLower(strings.TrimSpace(coding)); coding != "" && coding != "identity" {
			codings = append(codings, coding)
		}
	}
	return codings
}

// decoder returns a reader that decompresses a stream. It may block until the stream's header has come.
type decoder func(io.Reader) (io.Reader, error)

func decoderFor(coding string) (decoder, error) {
	switch coding {
	case "gzip", "x-gzip":
		return func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) }, nil
	case "deflate":
		return func(r io.Reader) (io.Reader, error) { return zlib.NewReader(r) }, nil
	default:
		return nil, errUnknownCoding
	}
}

// decode makes a response's body readable.
func decode(response *http.Response) error {
	codings := codingsOf(response.Header, "Content-Encoding")
	if len(codings) > maxCodings {
		return errUnknownCoding
	}
	for _, coding := range slices.Backward(codings) {
		open, err := decoderFor(coding)
		if err != nil {
			return err
		}
		replaceBody(response, &lazyReader{source: response.Body, open: open})
		response.Header.Del("Content-Encoding")
		setLength(response, unknownLength)
	}

	for _, name := range messageCodingHeaders {
		codings := codingsOf(response.Header, name)
		if len(codings) == 0 {
			continue
		}
		open, err := decoderFor(strings.Join(codings, ","))
		if err != nil {
			return err
		}
		messages := &messageDecoder{source: bufio.NewReader(response.Body), open: open}
		replaceBody(response, &pieceReader{next: messages.next})
		response.Header.Del(name)
		setLength(response, unknownLength)
	}
	return nil
}

// lazyReader starts a decoder at the first read, so that a response's headers do not wait for its body.
type lazyReader struct {
	source  io.Reader
	open    decoder
	decoded io.Reader
}

func (r *lazyReader) Read(p []byte) (int, error) {
	if r.decoded == nil {
		decoded, err := r.open(r.source)
		if err != nil {
			return 0, err
		}
		r.decoded = decoded
	}
	n, err := r.decoded.Read(p)
	if errors.Is(err, io.EOF) {
		// zlib stops at the end of its stream, and the trailers arrive only with the end of the body.
		if _, err := io.Copy(io.Discard, r.source); err != nil {
			return n, err
		}
	}
	return n, err
}
