package gateway

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/listen"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	// maxProxiedConnections bounds the connections that are open through the proxy, for each address family.
	maxProxiedConnections = 1024
	proxyDialTimeout      = 30 * time.Second
	// refusalTimeout bounds the time spent on telling a client that it has been refused.
	refusalTimeout = time.Second
)

// listenProxy starts the transparent TCP proxy on one of the gateway's addresses. The DNAT chain sends it the
// connections to addresses that are allowed only by name. Many names can share an address, so the proxy checks the
// name that each connection asks for.
func (g *gateway) listenProxy(address netip.Addr) error {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(address, proxyPort)))
	if err != nil {
		return err
	}
	g.supervise("serve the TCP proxy", func() error { return g.serveProxy(listen.Retrying(listener), address.Is4()) })
	return nil
}

func (g *gateway) serveProxy(listener net.Listener, isIPv4 bool) error {
	slots := make(chan struct{}, maxProxiedConnections)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		client := conn.(*net.TCPConn)

		select {
		case slots <- struct{}{}:
			go func() {
				g.proxy(client, isIPv4)
				<-slots
			}()
		default:
			reset(client)
			g.reporter.report(network.Attempt{
				Action:   network.Blocked,
				Protocol: "tcp",
				Detail:   "too many connections are open under name rules",
			})
		}
	}
}

// proxy relays one connection to its original destination, for as long as inspect allows it.
func (g *gateway) proxy(client *net.TCPConn, isIPv4 bool) {
	destination, err := originalDestination(client, isIPv4)
	if err != nil {
		reset(client)
		return
	}
	// The proxy connects before the client has sent anything, because in some protocols the server speaks first.
	conn, err := net.DialTimeout("tcp", destination.String(), proxyDialTimeout)
	if err != nil {
		reset(client)
		return
	}
	server := conn.(*net.TCPConn)
	defer client.Close()
	defer server.Close()

	downloadDone := make(chan struct{})
	go func() {
		defer close(downloadDone)
		_, err := io.Copy(client, server)
		finishCopy(client, server, err)
	}()

	allowed := func(name string) bool { return g.egress.allowsName(name, destination.Port()) }
	err = inspect(server, client, slices.Contains(webPorts, destination.Port()), allowed)
	refusal, refused := errors.AsType[*refusalError](err)
	if !refused {
		finishCopy(server, client, err)
		<-downloadDone
		return
	}

	g.reportRefusal(refusal, destination)

	// The client gets an error in its own protocol, because it would retry after a bare reset. The download must end
	// first, so that the reply is not mixed with the server's data.
	_ = client.SetDeadline(time.Now().Add(refusalTimeout))
	reset(server)
	<-downloadDone
	_, _ = io.WriteString(client, refusal.reply)
}

func (g *gateway) reportRefusal(refusal *refusalError, destination netip.AddrPort) {
	entry := destination.String()
	if policy.IsHostName(refusal.name) {
		entry = policy.Destination{Name: refusal.name, Port: destination.Port()}.String()
	}
	g.reporter.report(network.Attempt{
		Action:   network.Blocked,
		Protocol: "tcp",
		Name:     refusal.name,
		Address:  destination.Addr(),
		Port:     destination.Port(),
		Allow:    []string{entry},
		Detail:   refusal.reason,
	})
}

// finishCopy handles the end of the copy from src to dst. It passes EOF on as a half-close, and an error as a reset of
// both connections.
func finishCopy(dst, src *net.TCPConn, err error) {
	if errors.Is(err, net.ErrClosed) {
		return // The proxy has closed a connection itself, and may still have a refusal to send on the other.
	}
	if err == nil {
		err = dst.CloseWrite()
	}
	if err != nil {
		reset(dst)
		reset(src)
	}
}

// reset closes a connection with an RST instead of a FIN.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// originalDestination asks conntrack, with SO_ORIGINAL_DST, where a connection was going before DNAT.
func originalDestination(conn *net.TCPConn, isIPv4 bool) (netip.AddrPort, error) {
	socket, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	get := originalDestination6
	if isIPv4 {
		get = originalDestination4
	}

	var destination netip.AddrPort
	var getErr error
	if err := socket.Control(func(fd uintptr) { destination, getErr = get(int(fd)) }); err != nil {
		return netip.AddrPort{}, err
	}
	return destination, getErr
}

func originalDestination4(fd int) (netip.AddrPort, error) {
	// x/sys/unix has no getsockopt that returns a sockaddr_in. An ipv6_mreq starts with 16 bytes, which can hold one.
	result, err := unix.GetsockoptIPv6Mreq(fd, unix.SOL_IP, unix.SO_ORIGINAL_DST)
	if err != nil {
		return netip.AddrPort{}, err
	}
	sockaddr := result.Multiaddr
	port := binary.BigEndian.Uint16(sockaddr[2:4])
	address := netip.AddrFrom4([4]byte(sockaddr[4:8]))
	return netip.AddrPortFrom(address, port), nil
}

func originalDestination6(fd int) (netip.AddrPort, error) {
	// Likewise, an ip6_mtuinfo starts with a sockaddr_in6. IP6T_SO_ORIGINAL_DST has the same value as SO_ORIGINAL_DST.
	result, err := unix.GetsockoptIPv6MTUInfo(fd, unix.SOL_IPV6, unix.SO_ORIGINAL_DST)
	if err != nil {
		return netip.AddrPort{}, err
	}
	// The Port field holds the port in network byte order.
	port := binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, result.Addr.Port))
	return netip.AddrPortFrom(netip.AddrFrom16(result.Addr.Addr), port), nil
}
