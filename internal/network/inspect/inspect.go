// Package inspect finds the server names that a client asks for on a TCP connection, and forwards the connection's
// bytes unchanged for as long as those names are allowed.
//
//	TLS                    the SNI in the ClientHello
//	HTTP/1                 the host of every request, and what goes through a CONNECT tunnel or an upgrade
//	HTTP/2 without TLS     the :authority of every request
//	any other protocol     nothing, but it is refused on ports 80 and 443
//
// The package makes no system calls: it reads and writes through a Pipe.
package inspect

import (
	"errors"
	"net/netip"
	"strings"
	"time"
)

const (
	httpPort  = 80
	httpsPort = 443
)

// IsWebPort reports whether a name allows only TLS and HTTP on a port. Those ports are where many sites share an address.
func IsWebPort(port uint16) bool {
	return port == httpPort || port == httpsPort
}

// Pipe is one direction of a connection.
type Pipe interface {
	// Fill waits for data from the sender, and appends some to buffer. If timeout is not 0 and passes first, the error is
	// os.ErrDeadlineExceeded.
	Fill(buffer []byte, timeout time.Duration) ([]byte, error)
	// Write sends data to the receiver.
	Write(data []byte) error
	// Copy forwards the next n bytes from the sender to the receiver. It returns io.EOF if there are fewer.
	Copy(n int64) error
}

// Claim is a server that the client has asked for.
type Claim struct {
	// Host is in lower case, with no trailing dot. It is the client's own text, and need not be a valid name.
	Host string
	Port uint16
	// Proxied is whether the client asked the server to connect to Host, as a proxy, and not to be Host.
	Proxied bool
}

// Connection inspects one TCP connection. Upload and Download must run in goroutines of their own.
type Connection struct {
	// Port is the port that the client connected to.
	Port uint16
	// Allows decides each claim.
	Allows func(Claim) bool
	// Tolerates, if set, is asked about a stream that names no server where it must. If it agrees, the stream passes.
	Tolerates func(*Refusal) bool
	// Forward, if set, means that the other end is an HTTP proxy in place of the server. Only HTTP/1 can pass then.
	Forward *ForwardProxy

	requests requestQueue
}

// Upload forwards what the client sends. If it returns nil, nothing more needs to be inspected, and the caller must copy
// the rest. It returns io.EOF if the client has finished, and a *Refusal if the connection must end.
func (c *Connection) Upload(pipe Pipe) error {
	u := &upload{
		Connection: c,
		in:         stream{pipe: pipe, holdTimeout: holdTimeout},
		port:       c.Port,
		strict:     IsWebPort(c.Port),
		forward:    c.Forward,
	}

	err := u.inspect()
	refusal, refused := errors.AsType[*Refusal](err)
	switch {
	case err == nil:
		return u.in.forwardAll()
	case !refused:
		return err
	case refusal.Claim == nil && c.Tolerates != nil && u.forward == nil && c.Tolerates(refusal):
		return u.in.forwardAll()
	}

	if err := u.in.flush(); err != nil {
		return err
	}
	// A reply in the middle of an earlier response would be taken for a part of it.
	if !u.lastRequest.completesWithin(replyTimeout) {
		refusal.Reply = nil
	}
	return refusal
}

// upload is the state of the client's stream.
type upload struct {
	*Connection
	in stream
	// lastRequest is the latest HTTP/1 request, or nil.
	lastRequest *request

	// The fields below describe the innermost layer, and change when a tunnel or an upgrade starts.

	// port is the port of the server that is being spoken to.
	port uint16
	// strict is whether the layer must be TLS or HTTP.
	strict bool
	// tunnelHost is the target of the CONNECT request that opened the layer, if one did.
	tunnelHost string
	forward    *ForwardProxy
}

// inspect goes through the layers of the stream, until one needs no more checks.
func (u *upload) inspect() error {
	for {
		protocol, err := u.detect()
		switch {
		case err != nil:
			return err
		case protocol == protocolHTTP:
			more, err := u.forwardHTTP()
			if err != nil || !more {
				return err
			}
		case u.forward != nil:
			return unnamed("network.proxy refused CONNECT to this port, so only HTTP/1 can pass")
		case protocol == protocolTLS:
			return u.checkClientHello()
		case u.strict:
			return unnamed("it is not TLS or HTTP, which are all that a name allows on this port")
		default:
			return nil
		}
	}
}

// claim returns the claim to a host in the current layer.
func (u *upload) claim(host string) Claim {
	return Claim{Host: normalize(host), Port: u.port, Proxied: u.tunnelHost != ""}
}

// tunnelsToAddress reports whether the layer is a tunnel to an address, which the rules have therefore allowed.
func (u *upload) tunnelsToAddress() bool {
	_, err := netip.ParseAddr(u.tunnelHost)
	return err == nil
}

func normalize(host string) string {
	const maxLength = 255 // This is more than a valid name has, and bounds what the audit log gets.
	host = strings.TrimSuffix(strings.ToLower(host), ".")
	return strings.Clone(host[:min(len(host), maxLength)])
}
