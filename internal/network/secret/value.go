package secret

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
)

// MaxValueSize is enough for a large JWT.
const MaxValueSize = 16 << 10

// ParseValue drops the byte order mark and the white space that an editor, or echo, puts around a value. An error completes
// a sentence that starts with where the text is from, and has none of the text.
func ParseValue(text string) (string, error) {
	value := strings.TrimSpace(strings.TrimPrefix(text, "\ufeff"))
	switch {
	case len(text) > MaxValueSize:
		return "", fmt.Errorf("is larger than %d KiB", MaxValueSize>>10)
	case value == "":
		return "", errors.New("is empty")
	case strings.Contains(value, "\n"):
		return "", errors.New("has more than one line")
	case strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }):
		return "", errors.New("has a character that is not printable ASCII, as a file in UTF-16 does")
	default:
		return value, nil
	}
}

// ReadFile returns the value in a secret's file. An error names the file, and has none of its content.
func ReadFile(path string) (string, error) {
	// Without O_NONBLOCK, opening a FIFO would wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()

	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", path)
	}
	text, err := io.ReadAll(io.LimitReader(file, MaxValueSize+1))
	if err != nil {
		return "", err
	}

	value, err := ParseValue(string(text))
	if err != nil {
		return "", fmt.Errorf("%s %w", path, err)
	}
	return value, nil
}
