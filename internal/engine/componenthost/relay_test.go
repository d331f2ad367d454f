package componenthost

import (
	"encoding/binary"
	"encoding/hex"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// encodeTarget does what redirect.wat does.
func encodeTarget(secure bool, timeout uint64, authority, path string) string {
	data := []byte{0}
	if secure {
		data[0] = 1
	}
	data = binary.LittleEndian.AppendUint64(data, timeout)
	return hex.EncodeToString(append(data, authority+"/"+path...))
}

func TestTheRelaySendsATargetAsItWasWritten(t *testing.T) {
	for path, want := range map[string]string{
		"/a%2Fb?c=d;e": "/a%2Fb?c=d;e",
		"/100%/a|b?":   "/100%/a|b?",
		"":             "/",
		"?a":           "/?a",
		"//a":          "//a",
		"//a|b%2Fc":    "https://[::1]:8443//a|b%2Fc",
	} {
		target, timeout, ok := decodeTarget(encodeTarget(true, uint64(time.Second), "[::1]:8443", path))
		require.True(t, ok, path)
		assert.Equal(t, want, target.RequestURI())
		assert.Equal(t, time.Second, timeout)
	}
	for _, encoded := range []string{"", "zz", "01", encodeTarget(true, 0, "", "/")} {
		_, _, ok := decodeTarget(encoded)
		assert.False(t, ok, encoded)
	}
}

func FuzzTarget(f *testing.F) {
	f.Add(true, uint64(0), "example.com", "/a?b")
	f.Add(false, uint64(math.MaxUint64), "example.com:80", "//other.example/@x")
	f.Fuzz(func(t *testing.T, secure bool, nanoseconds uint64, authority, path string) {
		if strings.Contains(authority, "/") {
			return // wasmtime takes no such authority.
		}
		if target, timeout, ok := decodeTarget(encodeTarget(secure, nanoseconds, authority, path)); ok {
			assert.Equal(t, authority, target.Host)
			assert.Equal(t, secure, target.Scheme == "https")
			assert.True(t, strings.HasSuffix(target.RequestURI(), path), target.RequestURI())
			assert.GreaterOrEqual(t, timeout, time.Duration(0))
		}
	})
}

func TestOnlyACommandOfWASI02IsAccepted(t *testing.T) {
	command := []string{"wasi:cli/run@0.2.6"}
	require.NoError(t, checkCommand([]string{"wasi:io/poll@0.2.0", "wasi:http/types@0.2.6"}, command))
	require.ErrorContains(t, checkCommand(nil, []string{"wasi:http/incoming-handler@0.2.0"}), "does not export wasi:cli/run")
	require.ErrorContains(t, checkCommand([]string{"wasi:cli/stdout@0.3.0"}, command), "imports wasi:cli/stdout@0.3.0")
	require.ErrorContains(t, checkCommand([]string{"wasi:config/store@0.2.0"}, command), "imports wasi:config/store")
}
