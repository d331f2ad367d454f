package proxy

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/listen"
)

// listenTCP opens a listener for connections from the sandbox.
func listenTCP(endpoint netip.AddrPort) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1, Control: useReno}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", endpoint.String())
	if err != nil {
		return nil, err
	}
	return listen.Retrying(listener), nil
}

// useReno selects the simplest congestion control, which every kernel has. The path to the sandbox is one veth, where the
// pacing of an algorithm such as BBR only costs timer interrupts.
func useReno(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	})
}

// peerState is what a socket knows of the other end.
type peerState int

const (
	peerOpen peerState = iota
	peerSentFIN
	peerGone
)

// peerStateOf examines a socket without reading from it. errorWasTaken is whether a write may already have returned the
// socket's error, which the kernel reports only once.
func peerStateOf(conn *net.TCPConn, errorWasTaken bool) peerState {
	socket, err := conn.SyscallConn()
	if err != nil {
		return peerGone
	}

	state := peerOpen
	_ = socket.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		switch info.State {
		case unix.BPF_TCP_CLOSE_WAIT:
			state = peerSentFIN
		case unix.BPF_TCP_CLOSE:
			// Without an error, both sides have closed in order, and there may be data left to read.
			if code, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); code != 0 || errorWasTaken {
				state = peerGone
			}
		}
	})
	return state
}

// unreadBytes returns the memory that a socket's receive queue takes, which is the first field of SO_MEMINFO.
func unreadBytes(socket syscall.RawConn) (n int) {
	_ = socket.Control(func(fd uintptr) { n, _ = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MEMINFO) })
	return n
}

// setOption ignores errors. It is for options that only tune a socket.
func setOption(socket syscall.RawConn, level, option, value int) {
	_ = socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, value) })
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
