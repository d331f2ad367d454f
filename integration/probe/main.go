// Command probe makes the connections that the test image has no client for. It
// exits with 0 if the server answered, 1 if it was refused, and 28, as curl
// does, if nothing happened.
//
//	probe tcp|udp|raw HOST:PORT   an echo server; raw builds the UDP packet's frame itself
//	probe ping HOST
//	probe dns SERVER:PORT NAME    prints the addresses, asked over TCP
//	probe talk tcp|udp HOST:PORT STEP...   follows a script; see talk.go
//	probe flood KIND TIMES        many lookups or connections; see flood.go
//	probe load KIND NUMBER        holds many connections or queries open; see load.go
//	probe knock HOST:PORT...      tries each over TCP and UDP until it is killed
//	probe call NAME TARGET        one of the system calls in calls.go; it exits with 1 if that fails
//	probe show euid|capability    prints what it runs with; see self.go
//	probe threads NUMBER          starts threads, and counts them
//	probe share|visit DIR         the two ends of a test of a shared directory; see share.go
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
	kind, target := os.Args[1], os.Args[2]
	switch kind {
	case "ping":
		err = ping(target)
	case "dns":
		err = lookUp(target, os.Args[3])
	case "flood":
		times, _ := strconv.Atoi(os.Args[3])
		err = flood(target, times)
	case "load":
		number, _ := strconv.Atoi(os.Args[3])
		err = load(target, number)
	case "talk":
		err = talk(target, os.Args[3], os.Args[4:])
	case "knock":
		knock(os.Args[2:])
	case "call":
		err = call(target, os.Args[3])
	case "show":
		err = show(target)
	case "threads":
		err = startThreads(target)
	case "share":
		err = share(target)
	case "visit":
		err = visit(target)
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
	const echoReply, echoRequest = 0, 8
	request := []byte{echoRequest, 0, 0, 0, 0, 1, 0, 1} // type, code, checksum, identifier, sequence number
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
	if _, _, err := replies.ReadFrom(reply); err != nil {
		return err
	}
	if reply[0] != echoReply {
		return fmt.Errorf("ICMP type %d", reply[0])
	}
	return nil
}

// sendFrame sends conn's datagram through an AF_PACKET socket, which bypasses the IP stack and the qdisc.
func sendFrame(conn net.Conn) error {
	link, err := net.InterfaceByName("eth0")
	if err != nil {
		return err
	}
	etherType := binary.BigEndian.AppendUint16(nil, unix.ETH_P_IP)
	protocol := binary.NativeEndian.Uint16(etherType) // AF_PACKET takes it in network byte order.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, int(protocol))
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
	routerMAC := frame[6:12]

	packet := udpPacket(conn.LocalAddr().(*net.UDPAddr), conn.RemoteAddr().(*net.UDPAddr))
	frame = slices.Concat[[]byte](routerMAC, link.HardwareAddr, etherType, packet)
	return unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: link.Index, Protocol: protocol, Halen: 6})
}

// udpPacket returns an IPv4 packet that carries the greeting. It has no UDP checksum, which is optional in IPv4.
func udpPacket(from, to *net.UDPAddr) []byte {
	const ipHeaderSize, udpHeaderSize = 20, 8
	const udpLength = udpHeaderSize + len(greeting)

	ip := make([]byte, ipHeaderSize)
	ip[0] = 0x45 // version 4, with no options
	binary.BigEndian.PutUint16(ip[2:], uint16(ipHeaderSize+udpLength))
	ip[8] = 64 // TTL
	ip[9] = unix.IPPROTO_UDP
	copy(ip[12:], from.IP.To4())
	copy(ip[16:], to.IP.To4())
	binary.BigEndian.PutUint16(ip[10:], checksum(ip))

	udp := make([]byte, udpHeaderSize)
	binary.BigEndian.PutUint16(udp, from.AddrPort().Port())
	binary.BigEndian.PutUint16(udp[2:], to.AddrPort().Port())
	binary.BigEndian.PutUint16(udp[4:], uint16(udpLength))
	return slices.Concat(ip, udp, []byte(greeting))
}

// checksum returns the Internet checksum of an even number of bytes.
func checksum(data []byte) uint16 {
	var sum uint32
	for pair := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(pair))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16((sum + sum>>16) & 0xffff)
}
