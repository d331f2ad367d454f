package intercept

import (
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

const unknownLength = -1

// responseError means that the server's response cannot be passed on. It has none of the response's text.
type responseError struct{ error }

// readsResponse reports whether the response's body must be in a form that can be searched.
func (x *exchange) readsResponse() bool {
	return x.masks != nil || x.mayListTools()
}

// modifyResponse records the request, and puts the filters that the response needs in front of its body.
func (x *exchange) modifyResponse(response *http.Response) error {
	x.dropSentBody()

	// A client that tried the alternatives, such as QUIC, would only be refused.
	response.Header.Del("Alt-Svc")
	if x.Forward != nil && x.Forward.HidesPage(response) {
		clear(response.Header)
		replaceBody(response, http.NoBody)
		setLength(response, 0)
	}

	if err := x.filterResponse(response); err != nil {
		return err
	}
	x.buffer.isLarge = x.share.fast > 0 && isDownload(response)

	// The client's connection ends with the server's, and a server need not repeat the "Connection: close" that it was sent.
	isLast := response.Close || response.Request.Close
	if isLast && x.request.ProtoMajor == 1 && response.StatusCode != http.StatusSwitchingProtocols {
		response.Header.Set("Connection", "close")
	}

	record := x.describeAdmitted()
	record.Status = response.StatusCode
	x.config.Report(record)
	return nil
}

func (x *exchange) filterResponse(response *http.Response) error {
	if x.masks != nil {
		maskHeader(x.masks(), response.Header)
		maskHeader(x.masks(), response.Trailer)
	}
	if response.StatusCode == http.StatusSwitchingProtocols {
		return x.filterUpgrade(response)
	}

	hasBody := x.request.Method != http.MethodHead && response.ContentLength != 0 &&
		response.StatusCode != http.StatusNoContent && response.StatusCode != http.StatusNotModified
	if hasBody && x.readsResponse() {
		if err := decode(response); err != nil {
			return &responseError{err}
		}
	}
	if hasBody && x.mayListTools() {
		if err := x.filterTools(response); err != nil {
			return err
		}
	}
	if x.masks != nil {
		reader := &maskedReader{source: response.Body, masker: scrub.NewMasker(x.masks)}
		if hasEnvelopes(response.Header) {
			reader.messages = new(messageCounter)
		}
		response.Body = &maskedBody{maskedReader: reader, original: response.Body, response: response, masks: x.masks}
	}
	return nil
}

// maskHeader masks the values of a header, and removes a field whose name has a value.
func maskHeader(masks *scrub.Set, header http.Header) {
	for name, values := range header {
		if masks.HasFolded(name) {
			delete(header, name)
		}
		for i, value := range values {
			values[i] = masks.MaskString(value)
		}
	}
}

// replaceBody changes what is read from a response. Closing its body still closes the original.
func replaceBody(response *http.Response, body io.Reader) {
	response.Body = readCloser{Reader: body, Closer: response.Body}
}

func setLength(response *http.Response, length int64) {
	response.ContentLength = length
	response.Header.Del("Content-Length")
	if length != unknownLength {
		response.Header.Set("Content-Length", strconv.FormatInt(length, 10))
	}
}

type readCloser struct {
	io.Reader
	io.Closer
}

// maskedBody is a response's body with the values masked. Closing it masks the trailers, which have arrived by then.
type maskedBody struct {
	*maskedReader
	original io.Closer
	response *http.Response
	masks    func() *scrub.Set
}

func (b *maskedBody) Close() error {
	err := b.original.Close()
	if errors.Is(b.err, io.EOF) {
		maskHeader(b.masks(), b.response.Trailer)
	}
	return err
}

// maskedReader masks a stream in the buffer that it is read into.
type maskedReader struct {
	source io.Reader
	masker *scrub.Masker
	// messages is set for gRPC, whose client may wait for the end of a message before anything more is sent.
	messages *messageCounter
	// ready has the masked bytes that have yet to be read, and err is returned after them.
	ready []byte
	err   error
}

func (r *maskedReader) Read(p []byte) (int, error) {
	for len(r.ready) == 0 && r.err == nil && len(p) > 0 {
		var n int
		n, r.err = r.source.Read(p)
		endsMessage := r.messages != nil && r.messages.advance(p[:n])
		r.ready = r.masker.Next(p[:n])
		if endsMessage || errors.Is(r.err, io.EOF) {
			r.ready = append(r.ready, r.masker.Flush()...)
		}
	}

	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	if len(r.ready) > 0 {
		return n, nil
	}
	return n, r.err
}

// pieceReader reads the pieces that a function returns.
type pieceReader struct {
	next  func() ([]byte, error)
	piece []byte
	err   error
}

func (r *pieceReader) Read(p []byte) (int, error) {
	for len(r.piece) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.piece, r.err = r.next()
	}
	n := copy(p, r.piece)
	r.piece = r.piece[n:]
	return n, nil
}

// responseWriter passes on each part of a response at once, and adds nothing to it.
type responseWriter struct {
	http.ResponseWriter
	exchange *exchange
}

// Unwrap gives http.ResponseController the original.
func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *responseWriter) WriteHeader(status int) {
	x := w.exchange
	header := w.Header()
	isFinal := status >= http.StatusOK
	if !isFinal && x.masks != nil {
		maskHeader(x.masks(), header) // An informational response does not go through modifyResponse.
	}
	if _, hasType := header["Content-Type"]; !hasType && isFinal {
		header["Content-Type"] = nil // net/http would guess one.
	}
	w.ResponseWriter.WriteHeader(status)

	// The handler does not return until the request's body has ended, and the client may be waiting for this instead.
	if isFinal && x.request.ProtoMajor == 1 && x.request.ContentLength != 0 && header.Get("Content-Length") == "0" {
		_ = http.NewResponseController(w.ResponseWriter).Flush()
	}
}

func (w *responseWriter) Write(data []byte) (int, error) {
	n, err := w.ResponseWriter.Write(data)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(w.ResponseWriter).Flush()
}
