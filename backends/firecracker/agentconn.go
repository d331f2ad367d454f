package firecracker

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
)

// ttrpcHeaderSize is the size of a ttrpc frame's header, which starts with the payload's length.
// See https://github.com/containerd/ttrpc/blob/main/PROTOCOL.md.
const ttrpcHeaderSize = 10

var errUnsolicited = errors.New("the guest sent a reply that answers no call")

// agentConn is the connection for calls to the agent. It fails once the guest has sent more replies than there were
// calls. ttrpc logs each such reply and reads on, so a guest could otherwise fill containerd's log.
type agentConn struct {
	net.Conn
	// pending is an upper bound on the number of unanswered calls. It counts writes, and a long call takes several.
	pending atomic.Int64

	header [ttrpcHeaderSize]byte
	// unreadHeader and unreadPayload are the parts of the current frame that Read has not returned yet.
	unreadHeader  []byte
	unreadPayload int64
}

func (c *agentConn) Write(p []byte) (int, error) {
	c.pending.Add(1)
	return c.Conn.Write(p)
}

func (c *agentConn) Read(p []byte) (int, error) {
	if len(c.unreadHeader) == 0 && c.unreadPayload == 0 {
		if _, err := io.ReadFull(c.Conn, c.header[:]); err != nil {
			return 0, err
		}
		remaining := c.pending.Add(-1)
		if remaining < 0 {
			return 0, errUnsolicited
		}
		c.unreadHeader = c.header[:]
		c.unreadPayload = int64(binary.BigEndian.Uint32(c.header[:]))
	}

	if len(c.unreadHeader) > 0 {
		n := copy(p, c.unreadHeader)
		c.unreadHeader = c.unreadHeader[n:]
		return n, nil
	}
	n, err := c.Conn.Read(p[:min(int64(len(p)), c.unreadPayload)])
	c.unreadPayload -= int64(n)
	return n, err
}
