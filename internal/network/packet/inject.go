package packet

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// Verdict tells the gateway's rules what to do with an injected packet. It is never 0, which is what the loopback
// interface's own frames have in its place.
type Verdict byte

const (
	// Pass forwards the packet, and the rest of its flow.
	Pass Verdict = iota + 1
	// Relay sends a SYN, and the rest of its connection, to the proxy's listener.
	Relay
	// Refuse answers with a TCP reset, or with ICMP port unreachable.
	Refuse
	// Unreachable answers with ICMP network unreachable.
	Unreachable
	// Provoke delivers a Probe on a connection that has been revoked.
	Provoke
)

// VerdictOffset is where a frame has its verdict: the last byte of the Ethernet source address.
const VerdictOffset = 11

// OpenSocket returns a packet socket that sends on lo in the calling thread's network namespace, and receives nothing.
func OpenSocket() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "packet socket")

	const loopbackIndex = 1
	if err := unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: loopbackIndex}); err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("bind a packet socket to lo: %w", err)
	}
	return socket, nil
}

// Inject writes the packet to a socket from OpenSocket. A failure is like any other loss of a packet, so it is not
// reported.
func (p Packet) Inject(socket io.Writer, verdict Verdict) {
	etherType := uint16(unix.ETH_P_IPV6)
	if p.Source.Addr().Is4() {
		etherType = unix.ETH_P_IP
	}

	frame := make([]byte, header.EthernetMinimumSize, header.EthernetMinimumSize+len(p.data))
	frame[VerdictOffset] = byte(verdict)
	binary.BigEndian.PutUint16(frame[VerdictOffset+1:], etherType)
	frame = append(frame, p.data...)

	// The checksum is set in the copy, so that one packet can be injected from several goroutines.
	copied, _ := Parse(frame[header.EthernetMinimumSize:])
	copied.setChecksum()
	_, _ = socket.Write(frame)
}
