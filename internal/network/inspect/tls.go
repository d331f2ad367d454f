package inspect

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
)

// checkClientHello holds the stream back until it has checked the SNI.
func (u *upload) checkClientHello() error {
	if u.tunnelsToAddress() {
		return nil
	}
	name, err := u.peekServerName()
	if err != nil {
		return err
	}
	if name == "" {
		return unnamed("its TLS ClientHello has no server name").withTLSAlert()
	}
	if claim := u.claim(name); !u.Allows(claim) {
		return (&Refusal{Reason: "the server name in TLS is not allowed", Claim: &claim}).withTLSAlert()
	}
	return nil
}

// peekServerName returns the SNI. It is empty if the ClientHello has none, or is not valid.
func (u *upload) peekServerName() (string, error) {
	// crypto/tls does the parsing, and the handshake is aborted once that is done.
	var name string
	config := &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name = hello.ServerName
			return nil, errors.ErrUnsupported
		},
	}
	conn := &peekingConn{in: &u.in}
	_ = tls.Server(conn, config).Handshake()
	return name, conn.err
}

// peekingConn is a net.Conn that reads a stream without consuming it. Its writes fail, so that no alert from crypto/tls
// reaches the client.
type peekingConn struct {
	net.Conn
	in     *stream
	offset int
	// err is the stream's error, if it had one.
	err error
}

func (c *peekingConn) Read(p []byte) (int, error) {
	if _, c.err = c.in.peek(c.offset + 1); c.err != nil {
		return 0, c.err
	}
	n := copy(p, c.in.unparsed()[c.offset:])
	c.offset += n
	return n, nil
}

func (*peekingConn) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }
