package audit

import (
	"encoding/binary"
	"fmt"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// EscapeJSON returns equivalent JSON in which every unprintable character is a \u escape. encoding/json leaves many
// characters unescaped that a terminal interprets, such as U+009B (CSI) and U+202E (right-to-left override).
// Text that needs no change is returned without a copy.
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
		if invalid || (r != '\n' && !unicode.IsPrint(r)) {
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
	// In valid JSON, a raw tab or carriage return can only be white space between tokens.
	if r == '\t' || r == '\r' {
		return append(text, ' ')
	}
	for _, unit := range utf16.AppendRune(nil, r) {
		text = fmt.Appendf(text, `\u%04x`, unit)
	}
	return text
}
