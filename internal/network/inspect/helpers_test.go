package inspect

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// allowSiteOnly allows site.test, and through a proxy also 203.0.113.1. Port 25 is never allowed.
func allowSiteOnly(claim Claim) bool {
	address, _ := netip.ParseAddr(claim.Host)
	return claim.Port != 25 && (claim.Host == "site.test" || (claim.Proxied && address.String() == "203.0.113.1"))
}

// memoryPipe is a Pipe between a reader and a writer.
type memoryPipe struct {
	from io.Reader
	to   io.Writer
}

func (p memoryPipe) Fill(data []byte, _ time.Duration) ([]byte, error) {
	data = slices.Grow(data, 512)
	n, err := io.ReadAtLeast(p.from, data[len(data):len(data)+512], 1)
	return data[:len(data)+n], err
}

func (p memoryPipe) Write(data []byte) error {
	_, err := p.to.Write(data)
	return err
}

func (p memoryPipe) Copy(n int64) error {
	_, err := io.CopyN(p.to, p.from, n)
	return err
}

// finish does what a caller does with the result of Upload or Download, and returns the refusal if there is one.
func (p memoryPipe) finish(err error) *Refusal {
	if err == nil {
		_, _ = io.Copy(p.to, p.from)
	}
	refusal, _ := errors.AsType[*Refusal](err)
	return refusal
}

// outcome is what each end of a connection has received.
type outcome struct {
	atServer, atClient string
	refusal            *Refusal
}

// converse runs a connection. The server sends its next response each time that it has received an empty line, and closes
// the connection when it has none left.
func converse(c *Connection, client io.Reader, responses ...string) outcome {
	server := &scriptedServer{responses: responses, output: make(chan string, len(responses))}
	server.closeIfDone()

	var atClient bytes.Buffer
	var downloading sync.WaitGroup
	downloading.Go(func() {
		download := memoryPipe{from: server, to: &atClient}
		_ = download.finish(c.Download(download))
	})
	upload := memoryPipe{from: client, to: server}
	refusal := upload.finish(c.Upload(upload))

	server.responses = nil
	server.closeIfDone()
	downloading.Wait()
	return outcome{atServer: server.received.String(), atClient: atClient.String(), refusal: refusal}
}

type scriptedServer struct {
	received  bytes.Buffer
	responses []string
	output    chan string
	closeOnce sync.Once
	unread    string
}

func (s *scriptedServer) Write(data []byte) (int, error) {
	for _, b := range data {
		s.received.WriteByte(b)
		if len(s.responses) > 0 && bytes.HasSuffix(s.received.Bytes(), []byte("\r\n\r\n")) {
			s.output <- s.responses[0]
			s.responses = s.responses[1:]
			s.closeIfDone()
		}
	}
	return len(data), nil
}

func (s *scriptedServer) closeIfDone() {
	if len(s.responses) == 0 {
		s.closeOnce.Do(func() { close(s.output) })
	}
}

func (s *scriptedServer) Read(data []byte) (int, error) {
	for s.unread == "" {
		var ok bool
		if s.unread, ok = <-s.output; !ok {
			return 0, io.EOF
		}
	}
	n := copy(data, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

// http2Client writes the frames of one connection, whose header blocks share an HPACK table.
type http2Client struct {
	block   bytes.Buffer
	encoder *hpack.Encoder
}

// headers returns a block of names and values, split into a HEADERS and a CONTINUATION frame.
func (c *http2Client) headers(stream uint32, fields ...string) string {
	if c.encoder == nil {
		c.encoder = hpack.NewEncoder(&c.block)
	}
	c.block.Reset()
	for field := range slices.Chunk(fields, 2) {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]})
	}

	var frames bytes.Buffer
	framer := http2.NewFramer(&frames, nil)
	_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: c.block.Next(c.block.Len()/2 + 1)})
	_ = framer.WriteContinuation(stream, true, c.block.Bytes())
	return frames.String()
}

func (c *http2Client) get(stream uint32, authority string) string {
	return c.headers(stream, ":method", "GET", ":scheme", "http", ":path", "/", ":authority", authority)
}

// clientHello returns the first TLS record that crypto/tls sends for a server name.
func clientHello(name string) string {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }()

	hello := make([]byte, 4096)
	n, _ := server.Read(hello)
	return string(hello[:n])
}

// fragmented splits a TLS record into records of one byte each.
func fragmented(record string) string {
	typeAndVersion := record[:3]
	payload := record[5:]

	var records strings.Builder
	for _, b := range []byte(payload) {
		records.WriteString(typeAndVersion + "\x00\x01")
		records.WriteByte(b)
	}
	return records.String()
}
