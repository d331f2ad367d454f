package componenthost

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var testRelay = relay{prefix: "/token/"}

func TestTheRelayRestoresTheURL(t *testing.T) {
	for requestURI, want := range map[string]string{
		"/token/1example.com//a%2Fb?c=d;e": "https://example.com/a%2Fb?c=d;e",
		"/token/0example.com:8080/":        "http://example.com:8080/",
		"/token/1[::1]:8443///a":           "https://[::1]:8443//a",
		"/token/1example.com/?a":           "https://example.com/?a",
	} {
		target, ok := testRelay.target(requestURI)
		require.True(t, ok, requestURI)
		assert.Equal(t, want, target.String())
	}
	for _, requestURI := range []string{"/other/1example.com//", "/token/1//", "/token/1example.com", "/"} {
		_, ok := testRelay.target(requestURI)
		assert.False(t, ok, requestURI)
	}
}

func FuzzTarget(f *testing.F) {
	f.Add(true, "example.com", "/a?b")
	f.Add(false, "example.com:80", "//other.example/@x")
	f.Fuzz(func(t *testing.T, secure bool, authority, path string) {
		if strings.Contains(authority, "/") {
			return // wasmtime takes no such authority.
		}
		scheme := map[bool]string{false: "0", true: "1"}[secure]
		if target, ok := testRelay.target("/token/" + scheme + authority + "/" + path); ok {
			assert.Equal(t, authority, target.Host)
			assert.Equal(t, secure, target.Scheme == "https")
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
