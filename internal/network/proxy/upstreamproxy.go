package proxy

import (
	"bufio"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/internal/network/inspect"
)

const (
	// tunnelTimeout is how long the upstream proxy has to connect to a server.
	tunnelTimeout = 30 * time.Second
	// maxTunnelResponse bounds its answer to CONNECT.
	maxTunnelResponse = 16 << 10
)

// tunnelError is the upstream proxy's refusal of a CONNECT request.
type tunnelError struct {
	status int
}

func (e *tunnelError) Error() string {
	text := fmt.Sprintf("it answered %d %s", e.status, http.StatusText(e.status))
	if e.status == http.StatusProxyAuthRequired {
		text += "; check network.proxy_auth_file, which is sent as Basic credentials"
	}
	return text
}

// dialThroughProxy connects to the server through network.proxy.
//
// Most proxies allow CONNECT only to port 443. If one refuses it for port 80, the result is a connection to the proxy
// itself, and a ForwardProxy that rewrites c's requests for that.
func (c *connection) dialThroughProxy(ctx context.Context, s *settings) (*net.TCPConn, *inspect.ForwardProxy, error) {
	ctx, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()

	// The name is used only where it is what the workload was allowed. It could otherwise be any name at that address.
	authority := c.destination.Address.String()
	if c.destination.synthetic || c.inspected {
		authority = net.JoinHostPort(c.destination.name, strconv.Itoa(int(c.destination.Address.Port())))
	}
	var authorization string
	if s.ProxyAuth != "" {
		authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(s.ProxyAuth))
	}

	conn, err := c.relay.dialProxy(ctx, s)
	if err != nil {
		return nil, nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err = requestTunnel(conn, authority, authorization)
	if !stop() {
		return nil, nil, ctx.Err()
	}
	if err == nil {
		return conn, nil, nil
	}
	_ = conn.Close()

	const httpPort = 80
	refusal, refused := errors.AsType[*tunnelError](err)
	if !refused || !refusal.isAboutTheMethod() || c.destination.Address.Port() != httpPort {
		return nil, nil, err
	}
	forward := &inspect.ForwardProxy{Authorization: authorization}
	if !c.inspected {
		forward.Authority = authority
	}
	conn, err = c.relay.dialProxy(ctx, s)
	return conn, forward, err
}

func (e *tunnelError) isAboutTheMethod() bool {
	return slices.Contains([]int{
		http.StatusBadRequest, http.StatusForbidden, http.StatusMethodNotAllowed, http.StatusNotImplemented,
	}, e.status)
}

func (p *proxy) dialProxy(ctx context.Context, s *settings) (*net.TCPConn, error) {
	addresses := s.proxyAddresses
	if len(addresses) == 0 {
		addresses = p.resolver.lookUp(ctx, s.Proxy.Name)
	}
	return p.dialAny(ctx, addresses, s.Proxy.Port)
}

// dialAny tries the addresses in turn, and returns the last error if none accepts.
func (p *proxy) dialAny(ctx context.Context, addresses []netip.Addr, port uint16) (conn *net.TCPConn, err error) {
	err = errors.New("its name resolves to no address that the sandbox's network can reach")
	for _, address := range addresses {
		// The proxy connects from the sandbox's own addresses.
		if (address.Is4() && !netns.HasIPv4(p.config.Sandbox)) || (address.Is6() && !netns.HasIPv6(p.config.Sandbox)) {
			continue
		}
		conn, err = dial(ctx, netip.AddrPortFrom(address, port))
		if err == nil {
			break
		}
	}
	return conn, err
}

// requestTunnel sends CONNECT, and reads the response and not a byte more, since the server may speak first.
func requestTunnel(conn io.ReadWriter, authority, authorization string) error {
	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", authority)
	if authorization != "" {
		request += "Proxy-Authorization: " + authorization + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return err
	}

	reader := bufio.NewReader(oneByteReader{io.LimitReader(conn, maxTunnelResponse)})
	for {
		//nolint:bodyclose // Closing the body would read the tunnel's data.
		response, err := http.ReadResponse(reader, &http.Request{Method: http.MethodConnect})
		switch {
		case err != nil:
			// The cause is left out, because it would quote the response.
			return errors.New("it did not answer CONNECT in HTTP")
		case response.StatusCode/100 == 2:
			return nil
		case response.StatusCode/100 != 1:
			return &tunnelError{status: response.StatusCode}
		}
	}
}

// oneByteReader keeps a bufio.Reader from reading ahead.
type oneByteReader struct{ io.Reader }

func (r oneByteReader) Read(p []byte) (int, error) {
	return r.Reader.Read(p[:min(len(p), 1)])
}
