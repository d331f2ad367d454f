package audit

import (
	"encoding/binary"
	"fmt"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// EscapeJSON returns JSON with the same value, in which each character that is not printable is a \u escape.
// encoding/json leaves many raw that a terminal acts on, such as U+009B (CSI) and U+202E (right-to-left override).
// Text that needs no change is returned as it is.
func EscapeJSON(text []byte) []byte {
	var escaped []byte
	copied := 0
	for i := 0; i < len(text); {
		if len(text)-i >= 8 && notPrintableASCII(binary.LittleEndian.Uint64(text[i:])) == 0 {
			i += 8
			continue
		}
		r, size := utf8.DecodeRune(text[i:])
		invalid := r == utf8.RuneError && size == 1
		if invalid || r != '\n' && !unicode.IsPrint(r) {
			escaped = append(escaped, text[copied:i]...)
			escaped = appendEscape(escaped, r)
			copied = i + size
		}
		i += size
	}
	if copied == 0 {
		return text
	}
	return append(escaped, text[copied:]...)
}

func appendEscape(text []byte, r rune) []byte {
	// Valid JSON has these only between its tokens.
	if r == '\t' || r == '\r' {
		return append(text, ' ')
	}
	for _, unit := range utf16.AppendRune(nil, r) {
		text = fmt.Appendf(text, `\u%04x`, unit)
	}
	return text
}

// These two test the eight bytes of a word at once. Their result has the top bit set in the first byte that passes the
// test, and in none before it. Subtracting n from an ASCII byte sets that bit if the byte is below n.
const (
	eachByte = 0x0101010101010101
	topBits  = 0x8080808080808080
)

func notPrintableASCII(word uint64) uint64 {
	return (word | (word - eachByte*' ') | (word + eachByte)) & topBits
}

// notPlain finds a quote, a backslash, a control character or a byte that is not ASCII.
func notPlain(word uint64) uint64 {
	quotes, backslashes := word^(eachByte*'"'), word^(eachByte*'\\')
	return (word | (word - eachByte*' ') | (quotes - eachByte) | (backslashes - eachByte)) & topBits
}
