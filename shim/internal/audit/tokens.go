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

// This file has the decoder's methods for JSON's tokens. A failure moves to the end of the line, where all else fails.

func (d *decoder) check(ok bool) {
	if !ok {
		d.failed = true
		d.at = len(d.line)
	}
}

// peek skips white space, and returns the next byte, or 0 at the end.
func (d *decoder) peek() byte {
	for ; d.at < len(d.line); d.at++ {
		b := d.line[d.at]
		if b > ' ' || !isSpace(b) {
			return b
		}
	}
	return 0
}

func isSpace(b byte) bool { return b == ' ' || b == '\t' || b == '\r' || b == '\n' }

// take reads b if that comes next.
func (d *decoder) take(b byte) bool {
	if d.peek() != b {
		return false
	}
	d.at++
	return true
}

// open reads the start of an object or a list, and reports whether it has a member.
func (d *decoder) open(opening, closing byte) bool {
	d.check(d.take(opening))
	return !d.failed && !d.take(closing)
}

// next reads what follows a member, and reports whether there is another.
func (d *decoder) next(closing byte) bool {
	b := d.peek()
	d.at++
	d.check(b == ',' || b == closing)
	return b == ','
}

func (d *decoder) key() string {
	// As a shim writes it, a key has no escape, and no space around it.
	line, start := d.line, d.at+1
	end := plainEnd(line, start)
	if end+1 < len(line) && line[start-1] == '"' && line[end] == '"' && line[end+1] == ':' {
		d.at = end + 2
		return d.text[start:end]
	}
	key := d.string()
	d.check(d.take(':'))
	return key
}

func (d *decoder) string() string {
	if d.peek() != '"' {
		d.check(false)
		return ""
	}
	line, start := d.line, d.at+1
	end := plainEnd(line, start)
	if end < len(line) && line[end] == '"' {
		d.at = end + 1
		return d.text[start:end]
	}
	return d.escapedString(start, end)
}

// plainEnd returns the first index from i of a quote, a backslash, a control character or a byte that is not ASCII.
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

// escapedString reads the string whose content begins at start, and is plain until end.
func (d *decoder) escapedString(start, end int) string {
	for end < len(d.line) && d.line[end] != '"' {
		if d.line[end] == '\\' {
			end++
		}
		end = plainEnd(d.line, end+1)
	}
	d.check(end < len(d.line))
	if d.failed {
		return ""
	}
	d.at = end + 1
	quoted := d.line[start-1 : d.at]
	unquoted, err := jsontext.AppendUnquote(nil, quoted)
	if err == nil {
		return string(unquoted)
	}
	// encoding/json also takes invalid UTF-8.
	var text string
	d.check(json.Unmarshal(quoted, &text) == nil)
	return text
}

// rawString returns a string as it is written, with its quotes.
func (d *decoder) rawString() []byte {
	d.peek()
	start := d.at
	d.string()
	return d.line[start:d.at]
}

func (d *decoder) int() int {
	if d.take('-') {
		return -int(d.digits(math.MaxInt)) //nolint:gosec // digits has checked the range.
	}
	return int(d.digits(math.MaxInt)) //nolint:gosec // digits has checked the range.
}

func (d *decoder) uint(limit uint64) uint64 {
	d.peek()
	return d.digits(limit)
}

func (d *decoder) digits(limit uint64) (n uint64) {
	const most = 19 // any more could overflow
	rest, count := d.line[d.at:], 0
	for ; count < len(rest) && rest[count]-'0' <= 9; count++ {
		n = n*10 + uint64(rest[count]-'0')
	}
	d.at += count
	d.check(n <= limit && (count == 1 || count > 1 && count <= most && rest[0] != '0'))
	return n
}

// number returns any number as it is written.
func (d *decoder) number() string {
	d.peek()
	start := d.at
	for d.at < len(d.line) && strings.IndexByte("0123456789+-.eE", d.line[d.at]) >= 0 {
		d.at++
	}
	number := d.text[start:d.at]
	d.check(json.Valid(d.line[start:d.at]))
	return number
}

func (d *decoder) bool() bool {
	if d.peek() == 't' {
		d.literal("true")
		return true
	}
	d.literal("false")
	return false
}

func (d *decoder) literal(word string) { d.check(d.takeText(word)) }

// takeText reads text if exactly that comes next.
func (d *decoder) takeText(text string) bool {
	if !strings.HasPrefix(d.text[d.at:], text) {
		return false
	}
	d.at += len(text)
	return true
}

// skip reads any value.
func (d *decoder) skip() {
	d.depth++
	d.check(d.depth <= maxDepth)
	switch d.peek() {
	case '"':
		d.string()
	case '{':
		for more := d.open('{', '}'); more; more = d.next('}') {
			d.key()
			d.skip()
		}
	case '[':
		for more := d.open('[', ']'); more; more = d.next(']') {
			d.skip()
		}
	case 't', 'f':
		d.bool()
	case 'n':
		d.literal("null")
	default:
		d.number()
	}
	d.depth--
}
