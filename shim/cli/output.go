package cli

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"unicode"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// printJSON prints v as indented JSON, in which every non-printable character is escaped.
func printJSON[T any](w io.Writer, v T) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}

	_, err := w.Write(audit.EscapeJSON(text.Bytes()))
	return err
}

// orEmpty returns a list that is never nil, so that JSON has [] for it and not null.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

// printable replaces each non-printable character with a question mark, so that text from a workload cannot send
// escape sequences to the terminal or forge a line of output.
func printable(s string) string {
	// Nearly all text is printable ASCII, for which this loop is faster than strings.Map.
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return strings.Map(printableRune, s)
		}
	}
	return s
}

// printableLines is like printable, but keeps newlines and tabs.
func printableLines(s string) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' || r == '\t' {
			return r
		}
		return printableRune(r)
	}, s)
}

func printableRune(r rune) rune {
	if !unicode.IsPrint(r) {
		return '?'
	}
	return r
}

// shortID shortens a generated container ID to 12 characters, as Docker and nerdctl do.
func shortID(id string) string {
	const generatedLength, shortLength = 64, 12
	if len(id) == generatedLength {
		id = id[:shortLength]
	}
	return printable(id)
}
