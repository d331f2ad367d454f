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

// maxRelayed is how many connections a sandbox may have open under name rules.
const maxRelayed = 1024

// relayOn takes the TCP connections to addresses that only a name has opened.
func (g *gateway) relayOn(address netip.Addr) error {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(address, relayPort)))
	if err != nil {
		return err
	}
	busy := make(chan struct{}, maxRelayed)
	g.run("relay", func() error {
		connections := listen.Retrying(listener)
		for {
			conn, err := connections.Accept()
			if err != nil {
				return err
			}
			client := conn.(*net.TCPConn)
			select {
			case busy <- struct{}{}:
				go func() {
					g.relay(client, address.Is4())
					<-busy
				}()
			default:
				reset(client)
				g.log.note(network.Attempt{Action: network.Blocked, Protocol: "tcp", Detail: "too many connections are open under name rules"})
			}
		}
	})
	return nil
}

func (g *gateway) relay(client *net.TCPConn, is4 bool) {
	to, err := intendedDestination(client, is4)
	var conn net.Conn
	if err == nil {
		// The server is called at once, since in some protocols it speaks first.
		conn, err = net.DialTimeout("tcp", to.String(), 30*time.Second)
	}
	if err != nil {
		reset(client)
		return
	}
	server := conn.(*net.TCPConn)
	defer client.Close()
	defer server.Close()
	// finish passes on the end of one direction. An error ends both.
	finish := func(writer *net.TCPConn, err error) {
		if !errors.Is(err, net.ErrClosed) && (err != nil || writer.CloseWrite() != nil) {
			reset(client)
			reset(server)
		}
	}
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		_, err := io.Copy(client, server)
		finish(client, err)
	}()
	err = inspect(server, client, slices.Contains(webPorts, to.Port()), func(name string) bool { return g.rules.allowsName(name, to.Port()) })
	refused, isRefusal := errors.AsType[*refusal](err)
	if !isRefusal {
		finish(server, err)
		<-answered
		return
	}
	attempt := network.Attempt{Action: network.Blocked, Protocol: "tcp", Name: refused.name, Address: to.Addr(), Port: to.Port(), Detail: refused.why, Allow: []string{to.String()}}
	if policy.IsHostName(refused.name) {
		attempt.Allow = []string{policy.Destination{Name: refused.name, Port: to.Port()}.String()}
	}
	g.log.note(attempt)
	// A client that is only cut off would try again.
	_ = client.SetDeadline(time.Now().Add(time.Second))
	reset(server)
	<-answered
	_, _ = io.WriteString(client, refused.reply)
}

func reset(conn *net.TCPConn) { _, _ = conn.SetLinger(0), conn.Close() }

// intendedDestination returns where a connection was going before the filter diverted it.
func intendedDestination(conn *net.TCPConn, is4 bool) (to netip.AddrPort, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return to, err
	}
	// No call returns a socket address, so each of these is one whose result is large enough.
	closed := raw.Control(func(fd uintptr) {
		if is4 {
			var v *unix.IPv6Mreq
			if v, err = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST); err == nil {
				to = netip.AddrPortFrom(netip.AddrFrom4([4]byte(v.Multiaddr[4:])), binary.BigEndian.Uint16(v.Multiaddr[2:]))
			}
			return
		}
		var v *unix.IPv6MTUInfo
		if v, err = unix.GetsockoptIPv6MTUInfo(int(fd), unix.SOL_IPV6, unix.SO_ORIGINAL_DST); err == nil {
			to = netip.AddrPortFrom(netip.AddrFrom16(v.Addr.Addr), binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, v.Addr.Port)))
		}
	})
	return to, errors.Join(err, closed)
}
