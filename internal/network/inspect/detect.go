package inspect

import (
	"bytes"
	"encoding/binary"

	"golang.org/x/net/http/httpguts"
)

// protocol is the application protocol of a stream.
type protocol int

const (
	protocolUnknown protocol = iota
	protocolOther
	protocolTLS
	// protocolHTTP is HTTP/1, or the preface of HTTP/2, which has the form of a request.
	protocolHTTP
)

// tlsHandshakeRecord is the first byte that a TLS client sends.
const tlsHandshakeRecord = 0x16

// detect reads the stream until its protocol is known.
//
// Where any protocol may pass, it forwards the bytes that leave the question open as they come, because the client may be
// waiting for an answer to them. The git protocol, for one, starts like a request line and has no newline. That lets no
// request through: the server gets its first line without its end.
func (u *upload) detect() (protocol, error) {
	u.in.eager = !u.strict
	defer func() { u.in.eager = false }()

	start, err := u.in.peek(1)
	if err != nil {
		return protocolUnknown, err
	}
	if start[0] == tlsHandshakeRecord {
		return u.detectTLS()
	}
	return u.detectHTTP(u.strict)
}

// detectTLS tells a TLS record from another protocol's message that starts with the same byte, such as a length.
func (u *upload) detectTLS() (protocol, error) {
	start, err := u.in.peek(3)
	if err != nil || u.strict || (start[1] == 3 && 1 <= start[2] && start[2] <= 4) {
		return protocolTLS, err // Those are the versions from TLS 1.0 to 1.3.
	}

	// Some servers ignore the version in the first record, so one that has a ClientHello counts too.
	const clientHello, minHelloLength, maxRecordLength = 1, 42, 1 << 14
	start, err = u.in.peek(6)
	if err != nil {
		return protocolUnknown, err
	}
	length := binary.BigEndian.Uint16(start[3:])
	if start[5] == clientHello && minHelloLength <= length && length <= maxRecordLength {
		return protocolTLS, nil
	}
	return protocolOther, nil
}

// detectHTTP tells HTTP from other protocols. strict is whether the stream will be refused unless it is HTTP.
func (u *upload) detectHTTP(strict bool) (protocol, error) {
	line := requestLineMatcher{strict: strict}
	startWasDropped := false
	for scanned := 0; ; {
		result := line.feed(u.in.unparsed()[scanned:])
		if result == protocolHTTP && startWasDropped {
			return result, unnamed("its request line is too long")
		}
		if result != protocolUnknown {
			return result, nil
		}

		scanned = len(u.in.unparsed())
		if !strict && scanned >= maxHeldBytes {
			u.in.accept(scanned)
			scanned = 0
			startWasDropped = true
		}
		if err := u.in.more(); err != nil {
			return protocolUnknown, err
		}
	}
}

// requestLineMatcher finds out whether a stream's first line is an HTTP request line: a token, and later "HTTP/" and a
// version with white space on both sides. That is looser than HTTP's grammar, because some servers are too.
type requestLineMatcher struct {
	// strict gives up at a control character. It is for a stream that will be refused unless it is a valid request.
	strict bool
	// inMethod and pastMethod are both false in the white space before the line.
	inMethod, pastMethod bool
	// inVersion is whether only digits and dots have followed "HTTP/".
	inVersion bool
	// tail has the line's latest bytes.
	tail [len(" HTTP/")]byte
}

// feed takes the next bytes of the stream.
func (m *requestLineMatcher) feed(data []byte) protocol {
	for _, b := range data {
		if result := m.step(b); result != protocolUnknown {
			return result
		}
	}
	return protocolUnknown
}

func (m *requestLineMatcher) step(b byte) protocol {
	copy(m.tail[:], m.tail[1:])
	m.tail[len(m.tail)-1] = b

	switch {
	case isSpace(b) && m.inVersion:
		return protocolHTTP
	case b == '\n' && m.inMethod:
		return protocolOther
	case isSpace(b):
		m.pastMethod = m.inMethod
	case !m.pastMethod && !httpguts.IsTokenRune(rune(b)), m.strict && b < ' ':
		return protocolOther
	case isSpace(m.tail[0]) && bytes.EqualFold(m.tail[1:], []byte("HTTP/")):
		m.inVersion = true
	default:
		m.inMethod = true
		m.inVersion = m.inVersion && (b == '.' || ('0' <= b && b <= '9'))
	}
	return protocolUnknown
}

func isSpace(b byte) bool {
	return b == ' ' || ('\t' <= b && b <= '\r')
}
