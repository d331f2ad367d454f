package secret

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAPlaceholderHasTheShapeOfItsValueAndNothingElseOfIt(t *testing.T) {
	body := strings.Repeat("Secret_9", 4)
	for value, shape := range map[string]string{
		"sk-ant-api03-" + body:                 `^sk-ant-api03-[[:alnum:]]{32}$`,
		"sk-proj-" + body:                      `^sk-proj-[[:alnum:]]{32}$`,
		"github_pat_" + body:                   `^github_pat_[[:alnum:]]{32}$`,
		"AIza" + body:                          `^AIza[[:alnum:]]{32}$`,
		"vendor_" + body:                       `^vendor_[[:alnum:]]{32}$`,
		"eyJhbGciOiJI.eyJzdWIiOi.SflKxwRJ":     `^eyJ[[:alnum:]]{9}\.[[:alnum:]]{10}\.[[:alnum:]]{8}$`,
		"123e4567-e89b-12d3-a456-426614174000": `^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`,
		"horse-battery-staple":                 `^[[:alnum:]]{20}$`,
		"sk-x":                                 `^sk-[[:alnum:]]{16}$`,
	} {
		placeholder := NewPlaceholder(value)
		assert.Regexp(t, shape, placeholder)
		assert.NotContains(t, placeholder, "Secret")
		assert.NotEqual(t, placeholder, NewPlaceholder(value))
	}
}

func TestReadFileTakesAValueAsEditorsSaveIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	for _, text := range []string{"sk-value", "sk-value\n", "\ufeffsk-value\r\n", " sk-value \n\n"} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		value, err := ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, "sk-value", value)
	}

	for text, cause := range map[string]string{
		"\n":                                     "empty",
		"sk-value\nmore":                         "more than one line",
		"\xff\xfes\x00k\x00":                     "UTF-16",
		"sk-value\rHost: other.test":             "printable",
		strings.Repeat("sk-value", MaxValueSize): "16 KiB",
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := ReadFile(path)
		require.ErrorContains(t, err, cause)
		assert.NotContains(t, err.Error(), "sk-value")
	}
}

func TestReadFileDoesNotWaitForAFIFO(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	require.NoError(t, syscall.Mkfifo(path, 0o600))
	_, err := ReadFile(path)
	assert.ErrorContains(t, err, "not a regular file")
}
