package firecracker

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// scriptedGuest sends fixed bytes, and ignores what it is sent.
type scriptedGuest struct {
	net.Conn
	sends io.Reader
}

func (g scriptedGuest) Read(p []byte) (int, error) { return g.sends.Read(p) }
func (scriptedGuest) Write(p []byte) (int, error)  { return len(p), nil }

// readAfterCalls returns what the host reads of a guest's bytes, once it has made some calls.
func readAfterCalls(calls int, sent []byte) ([]byte, error) {
	conn := &agentConn{Conn: scriptedGuest{sends: bytes.NewReader(sent)}}
	for range calls {
		_, _ = conn.Write([]byte("call"))
	}
	return io.ReadAll(conn)
}

func ttrpcFrame(payloadSize uint32) []byte {
	frame := make([]byte, ttrpcHeaderSize+payloadSize)
	binary.BigEndian.PutUint32(frame, payloadSize)
	return frame
}

func TestAGuestGetsOneReplyForEachCall(t *testing.T) {
	replies := append(ttrpcFrame(5000), ttrpcFrame(0)...)
	got, err := readAfterCalls(2, replies)
	require.NoError(t, err)
	assert.Equal(t, replies, got)

	got, err = readAfterCalls(1, replies)
	require.ErrorIs(t, err, errUnsolicited)
	assert.Equal(t, ttrpcFrame(5000), got)
}

func FuzzAgentConnPassesOneFrameForEachCall(f *testing.F) {
	f.Add(uint8(1), append(ttrpcFrame(3), ttrpcFrame(1)...))
	f.Add(uint8(2), []byte("\xff\xff\xff\xff and too little"))
	f.Fuzz(func(t *testing.T, calls uint8, sent []byte) {
		end := 0
		for range calls {
			if len(sent)-end < ttrpcHeaderSize {
				break
			}
			end = min(len(sent), end+ttrpcHeaderSize+int(binary.BigEndian.Uint32(sent[end:])))
		}
		got, _ := readAfterCalls(int(calls), sent)
		assert.Equal(t, string(sent[:end]), string(got))
	})
}
