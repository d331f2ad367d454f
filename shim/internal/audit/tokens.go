package audit

import (
	"encoding/binary"
	"encoding/json"
	"encoding/json/jsontext"
	"math"
	"math/bits"
	"strings"
	"unicode/utf8"
)

// This file has the decoder's methods that read JSON tokens. They return no errors: see require.

// require marks the line as invalid unless ok is true. It then moves to the end of the line, so that every later
// read fails too, and callers need not check after each token.
func (d *decoder) require(ok bool) {
	if !ok {
		d.failed = true
		d.pos = len(d.line)
	}
}

// peek skips white space and returns the next byte, or 0 at the end of the line.
func (d *decoder) peek() byte {
	for ; d.pos < len(d.line); d.pos++ {
		b := d.line[d.pos]
		if b > ' ' || !isSpace(b) {
			return b
		}
	}
	return 0
}

func isSpace(b byte) bool { return b == ' ' || b == '\t' || b == '\r' || b == '\n' }

// accept consumes b if it is the next byte after any white space, and reports whether it did.
func (d *decoder) accept(b byte) bool {
	if d.peek() != b {
		return false
	}
	d.pos++
	return true
}

// expect consumes b, which must be the next byte after any white space.
func (d *decoder) expect(b byte) {
	found := d.accept(b)
	d.require(found)
}

// firstMember consumes the opening bracket of an object or an array, and reports whether it has a member.
func (d *decoder) firstMember(opening, closing byte) bool {
	d.expect(opening)
	return !d.failed && !d.accept(closing)
}

// nextMember consumes the comma or closing bracket after a member, and reports whether another member follows.
func (d *decoder) nextMember(closing byte) bool {
	b := d.peek()
	d.pos++
	d.require(b == ',' || b == closing)
	return b == ','
}

// readKey reads an object's key and the colon after it.
func (d *decoder) readKey() string {
	// Fast path: a shim writes keys with no escapes and no surrounding white space.
	line, start := d.line, d.pos+1
	end := plainEnd(line, start)
	if end+1 < len(line) && line[start-1] == '"' && line[end] == '"' && line[end+1] == ':' {
		d.pos = end + 2
		return d.text[start:end]
	}
	key := d.readString()
	d.expect(':')
	return key
}

func (d *decoder) readString() string {
	if d.peek() != '"' {
		d.require(false)
		return ""
	}
	line, start := d.line, d.pos+1
	end := plainEnd(line, start)
	if end < len(line) && line[end] == '"' {
		d.pos = end + 1
		return d.text[start:end]
	}
	return d.readEscapedString(start, end)
}

// plainEnd returns the index of the first quote, backslash, control character or non-ASCII byte at or after i.
func plainEnd(line []byte, i int) int {
	for ; i+8 <= len(line); i += 8 {
		found := notPlain(binary.LittleEndian.Uint64(line[i : i+8]))
		if found != 0 {
			return i + bits.TrailingZeros64(found)/8
		}
	}
	for i < len(line) && line[i] != '"' && line[i] != '\\' && line[i] >= ' ' && line[i] < utf8.RuneSelf {
		i++
	}
	return i
}

// readEscapedString is the slow path of readString. The content begins at start, and plainEnd has stopped at end.
func (d *decoder) readEscapedString(start, end int) string {
	for end < len(d.line) && d.line[end] != '"' {
		if d.line[end] == '\\' {
			end++
		}
		end = plainEnd(d.line, end+1)
	}
	d.require(end < len(d.line))
	if d.failed {
		return ""
	}
	d.pos = end + 1
	quoted := d.line[start-1 : d.pos]
	unquoted, err := jsontext.AppendUnquote(nil, quoted)
	if err == nil {
		return string(unquoted)
	}
	// jsontext rejects invalid UTF-8, which encoding/json accepts.
	var text string
	err = json.Unmarshal(quoted, &text)
	d.require(err == nil)
	return text
}

// readRawString returns a string without unescaping it, including its quotes.
func (d *decoder) readRawString() []byte {
	d.peek()
	start := d.pos
	d.readString()
	return d.line[start:d.pos]
}

func (d *decoder) readInt() int {
	if d.accept('-') {
		return -int(d.readDigits(math.MaxInt)) //nolint:gosec // readDigits has checked the range.
	}
	return int(d.readDigits(math.MaxInt)) //nolint:gosec // readDigits has checked the range.
}

func (d *decoder) readUint(limit uint64) uint64 {
	d.peek()
	return d.readDigits(limit)
}

// readDigits reads a decimal integer that must not exceed limit.
func (d *decoder) readDigits(limit uint64) (n uint64) {
	const maxDigits = 19 // A longer number could overflow a uint64.
	rest, count := d.line[d.pos:], 0
	for ; count < len(rest) && rest[count]-'0' <= 9; count++ {
		n = n*10 + uint64(rest[count]-'0')
	}
	d.pos += count
	leadingZero := count > 1 && rest[0] == '0'
	d.require(count > 0 && count <= maxDigits && !leadingZero && n <= limit)
	return n
}

// readNumber returns the text of any JSON number.
func (d *decoder) readNumber() string {
	d.peek()
	start := d.pos
	for d.pos < len(d.line) && strings.IndexByte("0123456789+-.eE", d.line[d.pos]) >= 0 {
		d.pos++
	}
	number := d.text[start:d.pos]
	d.require(json.Valid(d.line[start:d.pos]))
	return number
}

func (d *decoder) readBool() bool {
	if d.peek() == 't' {
		d.readLiteral("true")
		return true
	}
	d.readLiteral("false")
	return false
}

func (d *decoder) readLiteral(word string) {
	found := d.acceptText(word)
	d.require(found)
}

// acceptText consumes text if the input continues with exactly those bytes, and reports whether it did.
func (d *decoder) acceptText(text string) bool {
	if !strings.HasPrefix(d.text[d.pos:], text) {
		return false
	}
	d.pos += len(text)
	return true
}

// skipValue validates and discards a value of any type.
func (d *decoder) skipValue() {
	d.depth++
	d.require(d.depth <= maxDepth)
	switch d.peek() {
	case '"':
		d.readString()
	case '{':
		for more := d.firstMember('{', '}'); more; more = d.nextMember('}') {
			d.readKey()
			d.skipValue()
		}
	case '[':
		for more := d.firstMember('[', ']'); more; more = d.nextMember(']') {
			d.skipValue()
		}
	case 't', 'f':
		d.readBool()
	case 'n':
		d.readLiteral("null")
	default:
		d.readNumber()
	}
	d.depth--
}
