// Command probe makes the connections that the test image has no client for. It
// exits with 0 if the server answered, 1 if it was refused, and 28, as curl
// does, if nothing happened.
//
//	probe tcp|udp|raw HOST:PORT   an echo server; raw builds the UDP packet's frame itself
//	probe ping HOST
//	probe dns SERVER:PORT NAME    prints the addresses, asked over TCP
//	probe flood KIND TIMES
//	probe call NAME TARGET        one of the system calls in calls.go; it exits with 1 if that fails
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	timeout  = 20 * time.Second
	greeting = "\x00hello"
)

func main() {
	var err error
	switch kind, target := os.Args[1], os.Args[2]; kind {
	case "ping":
		err = ping(target)
	case "dns":
		err = lookUp(target, os.Args[3])
	case "flood":
		times, _ := strconv.Atoi(os.Args[3])
		err = flood(target, times)
	case "call":
		err = call(target, os.Args[3])
	case "raw":
		err = echo("udp", target, sendFrame)
	default:
		err = echo(kind, target, greet)
	}
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, err)
	if os.IsTimeout(err) {
		os.Exit(28)
	}
	os.Exit(1)
}

func greet(conn net.Conn) error {
	_, err := io.WriteString(conn, greeting)
	return err
}

func echo(network, target string, send func(net.Conn) error) error {
	conn, err := net.DialTimeout(network, target, timeout) //nolint:gosec // Reaching what it is told to is its job.
	if err != nil {
		return err
	}
	defer conn.Close()
	if stream, ok := conn.(*net.TCPConn); ok {
		_ = stream.SetLinger(0) // Skip TIME_WAIT, or a flood would run out of ports.
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if err := send(conn); err != nil {
		return err
	}
	_, err = io.ReadFull(conn, make([]byte, len(greeting)))
	return err
}

func lookUp(server, name string) error {
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.DialTimeout("tcp", server, timeout) //nolint:gosec // Reaching what it is told to is its job.
	}}
	addresses, err := resolver.LookupNetIP(context.Background(), "ip4", name+".")
	fmt.Println(addresses)
	return err
}

func ping(host string) error {
	conn, err := net.Dial("ip4:icmp", host) //nolint:gosec // Reaching what it is told to is its job.
	if err != nil {
		return err
	}
	request := []byte{8, 0, 0, 0, 0, 1, 0, 1}
	binary.BigEndian.PutUint16(request[2:], checksum(request))
	// A connected socket would not show an error that comes from a router.
	replies, err := net.ListenPacket("ip4:icmp", "0.0.0.0")
	if err != nil {
		return err
	}
	if _, err := conn.Write(request); err != nil {
		return err
	}
	_ = replies.SetDeadline(time.Now().Add(timeout))
	reply := make([]byte, 1500)
	if _, _, err := replies.ReadFrom(reply); err != nil || reply[0] == 0 {
		return err
	}
	return fmt.Errorf("ICMP type %d", reply[0])
}

// sendFrame sends conn's datagram through an AF_PACKET socket, which bypasses the IP stack and the qdisc.
func sendFrame(conn net.Conn) error {
	link, err := net.InterfaceByName("eth0")
	if err != nil {
		return err
	}
	ip := binary.NativeEndian.Uint16([]byte{8, 0})
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, int(ip))
	if err != nil {
		return err
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1)
	// The answer to any query shows the router's hardware address.
	_, _ = net.LookupHost("site.test.")
	frame := make([]byte, 1500)
	for !slices.Equal(frame[:6], link.HardwareAddr) {
		if _, _, err := unix.Recvfrom(fd, frame, unix.MSG_DONTWAIT); err != nil {
			return err
		}
	}
	from := conn.LocalAddr().(*net.UDPAddr)
	to := conn.RemoteAddr().(*net.UDPAddr)
	header := slices.Concat[[]byte]([]byte{
		0x45, 0, 0, byte(28 + len(greeting)), 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0,
	}, from.IP.To4(), to.IP.To4())
	binary.BigEndian.PutUint16(header[10:], checksum(header))
	ports := binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, from.AddrPort().Port()), to.AddrPort().Port())
	frame = slices.Concat[[]byte](frame[6:12], link.HardwareAddr, []byte{8, 0}, header, ports,
		[]byte{0, byte(8 + len(greeting)), 0, 0}, []byte(greeting))
	return unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: link.Index, Protocol: ip, Halen: 6})
}

func checksum(data []byte) uint16 {
	var sum uint32
	for pair := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(pair))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16((sum + sum>>16) & 0xffff)
}
