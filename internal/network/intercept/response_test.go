package intercept

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/network/scrub"
)

func gzipped(text string) []byte {
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	must(io.WriteString(writer, text))
	_ = writer.Close()
	return compressed.Bytes()
}

func envelope(flags byte, message []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(message))), message...)
}

func TestAnEchoIsMaskedInHeadersBodyAndTrailers(t *testing.T) {
	handler := func(w http.ResponseWriter, r *http.Request) {
		echo := r.Header.Get("Authorization")
		w.Header().Set("Location", "https://other.test/?key="+echo)
		w.Header().Set("X-"+value, "1")
		w.Header().Set("Trailer", "X-Announced")
		_, _ = io.WriteString(w, echo)
		flush(w)
		w.Header().Set("X-Announced", echo)
		w.Header().Set(http.TrailerPrefix+"X-Late", echo)
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		for _, sent := range []string{"Bearer " + placeholder, basic("user:" + placeholder), basic(placeholder + ":")} {
			got := f.send("GET", "/", "", "Authorization: "+sent)
			assert.NotEqual(f, sent, f.onlyRequest().Header.Get("Authorization"))
			assert.Equal(f, sent, got.body)
			assert.Equal(f, "https://other.test/?key="+sent, got.header.Get("Location"))
			assert.Equal(f, http.Header{"X-Announced": {sent}, "X-Late": {sent}}, got.trailer)
			assert.Empty(f, got.header.Get("X-"+value))
		}
	})
}

func TestAnEchoIsMaskedWhereNetHTTPWouldQuoteIt(t *testing.T) {
	for name, response := range map[string]string{
		"an informational response": "HTTP/1.1 103 Early Hints\r\nLink: %s\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
		"a status line":             "HTTP/1.1 401 Bad key %s\r\nContent-Length: 0\r\n\r\n",
		"a malformed response":      "%s\r\n\r\n",
		"a body that is cut off":    "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n%.30s",
		"an unknown coding":         "HTTP/1.1 200 OK\r\nContent-Encoding: %s\r\nContent-Length: 1\r\n\r\nx",
		"an upgrade":                "HTTP/1.1 101 %[1]s\r\nConnection: Upgrade\r\nUpgrade: %[1]s\r\n\r\n%[1]s",
	} {
		f := newFixture(t, withSecret, func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			fmt.Fprintf(conn, response, value)
			_ = conn.Close()
		})
		_, reader := f.sendRaw("GET / HTTP/1.1\r\nHost: " + host + "\r\n" + bearer + "\r\nConnection: close\r\n\r\n")
		got, _ := io.ReadAll(reader)
		f.onlyRequest()
		assert.NotContains(t, string(got), value[:12], name)
		f.mu.Lock()
		assert.NotContains(t, fmt.Sprint(f.records), value[:12], name)
		f.mu.Unlock()
	}
}

func TestCompressionDoesNotHideAnEcho(t *testing.T) {
	var deflated bytes.Buffer
	writer := zlib.NewWriter(&deflated)
	must(io.WriteString(writer, value))
	require.NoError(t, writer.Close())

	bodies := map[string][]byte{
		"gzip": gzipped(value), "GZIP, gzip": gzipped(string(gzipped(value))), "deflate": deflated.Bytes(),
		"br": {1}, "zstd": {1},
	}
	handler := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Encoding", r.Header.Get("X-Coding"))
		w.Header().Set("Trailer", "X-Checksum")
		_, _ = w.Write(bodies[r.Header.Get("X-Coding")])
		w.Header().Set("X-Checksum", "1")
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		for coding := range bodies {
			got := f.send("GET", "/", "", bearer, "X-Coding: "+coding, "Accept-Encoding: br, gzip;q=0.5, zstd")
			assert.Equal(f, "gzip", f.onlyRequest().Header.Get("Accept-Encoding"))
			assert.Empty(f, got.header.Get("Content-Encoding"), coding)
			if coding == "br" || coding == "zstd" {
				assert.Equal(f, http.StatusBadGateway, got.status)
			} else {
				assert.Equal(f, placeholder, got.body, coding)
				assert.Equal(f, "1", got.trailer.Get("X-Checksum"), coding)
			}
		}

		f.send("HEAD", "/", "", "X-Coding: br", "Accept-Encoding: gzip", "Range: bytes=1-")
		assert.Equal(f, "identity", f.onlyRequest().Header.Get("Accept-Encoding"))
	})
}

func TestCompressedGRPCMessagesAreMasked(t *testing.T) {
	handler := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Grpc-Encoding", "gzip")
		_, _ = w.Write(append(envelope(compressedFlag, gzipped(value)), envelope(0, []byte("plain"))...))
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		got := f.send("POST", "/", "", bearer)
		assert.Equal(f, string(envelope(0, []byte(placeholder)))+string(envelope(0, []byte("plain"))), got.body)
		assert.Empty(f, got.header.Get("Grpc-Encoding"))
	})
}

// The server answers each piece of the request before it gets the next, so any buffering would stop the test.
func TestStreamsPassInBothDirectionsAtOnce(t *testing.T) {
	handler := func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		compressed := gzip.NewWriter(w)
		defer compressed.Close()
		w.Header().Set("Content-Encoding", "gzip")
		flush(w)
		for lines := bufio.NewScanner(r.Body); lines.Scan(); {
			_, _ = compressed.Write(lines.Bytes())
			_ = compressed.Flush()
			flush(w)
		}
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		body, pieces := io.Pipe()
		defer pieces.Close()
		response := f.start("POST", "/", body, bearer) //nolint:bodyclose // The fixture closes it.

		for _, step := range []struct{ sent, received string }{
			{"tokens", "tokens"}, {"ask", "ask"}, {" key " + value[:20], " key "}, {value[20:], placeholder},
		} {
			must(io.WriteString(pieces, step.sent+"\n"))
			expect(f, response.Body, step.received)
		}
	})
}

func TestARequestAndItsResponseAreNotAddedTo(t *testing.T) {
	handler := func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = nil
		w.Header().Set("Location", "https://other.test/")
		w.Header().Set("Alt-Svc", `h3=":443"`)
		w.WriteHeader(http.StatusFound)
		_, _ = io.WriteString(w, "<html>")
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		got := f.send("GET", "/@types%2fnode/a%7Cb?x=1;y=%zz", "", "User-Agent: ")
		assert.Equal(f, http.StatusFound, got.status, "a redirect is the client's to follow")
		assert.Equal(f, "6", got.header.Get("Content-Length"))
		assert.Empty(f, got.header.Get("Content-Type")+got.header.Get("Alt-Svc"))

		received := f.onlyRequest()
		assert.Equal(f, "/@types%2fnode/a%7Cb?x=1;y=%zz", received.RequestURI)
		assert.Equal(f, host, received.Host)
		assert.Empty(f, received.Header)
		assert.Equal(f, strings.HasSuffix(f.Name(), "2"), received.ProtoMajor == 2)
	})
}

func TestAGRPCMessageIsNotHeldBackForTheNext(t *testing.T) {
	message := string(envelope(0, []byte(value[:20])))
	handler := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/grpc")
		_, _ = io.WriteString(w, message)
		flush(w)
		<-r.Context().Done()
	}
	forEachProtocol(t, withSecret, handler, func(f *fixture) {
		expect(f, f.start("POST", "/", nil).Body, message) //nolint:bodyclose // The fixture closes it.
	})
}

const upgrade = "GET /socket HTTP/1.1\r\nHost: " + host + "\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" +
	"Sec-WebSocket-Extensions: permessage-deflate\r\n" + bearer + "\r\n\r\n"

// echoWebSocket sends back the client's bytes, so a test writes the frames that it wants the server to send.
func echoWebSocket(w http.ResponseWriter, _ *http.Request) {
	conn, _, _ := http.NewResponseController(w).Hijack()
	defer conn.Close()
	_, _ = io.WriteString(conn, "HTTP/1.1 101 "+value+"\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	_, _ = io.Copy(conn, conn)
}

func frame(flags byte, payload string) string {
	return string(frameHeader(flags, uint64(len(payload)))) + payload
}

func TestWebSocketMessagesAreMaskedAcrossFragments(t *testing.T) {
	f := newFixture(t, withSecret, echoWebSocket)
	conn, reader := f.sendRaw(upgrade)
	response := must(http.ReadResponse(reader, nil)) //nolint:bodyclose // It has none.
	require.Equal(t, "101 Switching Protocols", response.Status)
	assert.Empty(t, f.onlyRequest().Header.Get("Sec-WebSocket-Extensions"))
	assert.Equal(t, http.StatusSwitchingProtocols, f.lastRecord(network.Allowed).Status)

	const text, ping = 0x01, 0x89
	long := strings.Repeat(" ", 3*smallBufferSize-10)
	for _, step := range []struct{ sent, received string }{
		{frame(finalBit|text, "sk-real"), frame(finalBit|text, "sk-real")},
		{frame(finalBit|text, long+value), frame(finalBit|text, long+placeholder)},
		{frame(text, "a "+value[:9]), frame(text, "a ")},
		{frame(ping, value), frame(ping, placeholder)},
		{frame(finalBit, value[9:]), frame(finalBit, placeholder)},
	} {
		must(io.WriteString(conn, step.sent))
		expect(t, reader, step.received)
	}

	must(io.WriteString(conn, frame(finalBit|0x40|text, "compressed")))
	rest, _ := io.ReadAll(reader)
	assert.Empty(t, rest)
}

// payloadsOf joins the payloads of the data frames in a stream.
func payloadsOf(stream []byte) (joined []byte) {
	frames := &frameMasker{source: bufio.NewReader(bytes.NewReader(stream))}
	for frames.readHeader() == nil {
		payload, _ := io.ReadAll(io.LimitReader(frames.source, int64(frames.unread)))
		if frames.flags&controlBit == 0 {
			joined = append(joined, payload...)
		}
		if frames.flags&(controlBit|finalBit) == finalBit {
			joined = append(joined, '\n')
		}
	}
	return joined
}

func FuzzFrameMasker(f *testing.F) {
	f.Add([]byte(frame(0x01, value[:5]) + frame(0x89, "") + frame(0x80, value[5:]) + frame(0x82, strings.Repeat(value, 9))))
	set := scrub.NewSet(scrub.Text{Value: value})
	masks := func() *scrub.Set { return set }
	f.Fuzz(func(t *testing.T, stream []byte) {
		frames := &frameMasker{source: bufio.NewReader(bytes.NewReader(stream)), masks: masks, masker: scrub.NewMasker(masks)}
		masked, _ := io.ReadAll(&pieceReader{next: frames.next})
		require.NotContains(t, string(payloadsOf(masked)), value)
	})
}

func FuzzMessageDecoder(f *testing.F) {
	f.Add(append(envelope(compressedFlag, gzipped(value)), envelope(0, nil)...))
	f.Fuzz(func(t *testing.T, stream []byte) {
		messages := &messageDecoder{source: bufio.NewReader(bytes.NewReader(stream)), open: must(decoderFor("gzip"))}
		for message, err := messages.next(); err == nil; message, err = messages.next() {
			require.Equal(t, envelope(message[0]&^compressedFlag, message[envelopeSize:]), message)
		}
	})
}
