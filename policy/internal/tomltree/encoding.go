package tomltree

import (
	"bytes"
	"errors"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// decode returns the text as UTF-8 with LF line endings. A byte order mark selects UTF-16, and is removed.
//
// Other input passes through unchanged. A UTF-8 decoder would replace invalid bytes with U+FFFD, and so alter a
// path silently, whereas the parser reports them.
func decode(data []byte) ([]byte, error) {
	// The decoder turns half a UTF-16 code unit into U+FFFD. In a comment, that would hide that the rest is missing.
	isUTF16 := bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff"))
	if isUTF16 && len(data)%2 == 1 {
		return nil, errors.New("it is UTF-16 that has been cut short")
	}

	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, err
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(text, []byte("\r"), []byte("\n")), nil
}
