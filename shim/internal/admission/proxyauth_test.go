package admission

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func readProxyAuthFrom(t *testing.T, text string) (string, error) {
	path := filepath.Join(t.TempDir(), "auth")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return ReadProxyAuth(policy.EgressAllowlist, &policy.Network{ProxyAuthFile: path})
}

func TestProxyCredentialsAreReadAsEditorsSaveThem(t *testing.T) {
	const want = `corp\ann:s3 cr:ét `
	for _, text := range []string{want, want + "\n", want + "\r\n", want + "\n\n", "\ufeff" + want + "\r\n"} {
		got, err := readProxyAuthFrom(t, text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestMalformedProxyCredentialsAreRefusedAndNotShown(t *testing.T) {
	for want, text := range map[string]string{
		"is empty":           "\n",
		"has no colon":       "s3cret\n",
		"has no user":        ":s3cret\n",
		"more than one line": "ann:s3cret\nbob:s3cret\n",
		"control character":  "ann:s3cret\rX-Header: 1",
		"larger than 16 KiB": "ann:" + strings.Repeat("s3cret", 3000),
	} {
		_, err := readProxyAuthFrom(t, text)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestProxyCredentialsAreNeededOnlyWithANetwork(t *testing.T) {
	settings := &policy.Network{ProxyAuthFile: filepath.Join(t.TempDir(), "missing")}
	_, err := ReadProxyAuth(policy.EgressPublic, settings)
	require.ErrorContains(t, err, settings.ProxyAuthFile)

	_, err = ReadProxyAuth(policy.EgressNone, settings)
	require.NoError(t, err)
}

func FuzzParseProxyAuth(f *testing.F) {
	f.Add("\ufeffann:s3cret\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		credentials, err := parseProxyAuth(text)
		if err == nil {
			assert.Positive(t, strings.Index(credentials, ":"))
			assert.False(t, strings.ContainsAny(credentials, "\r\n\x00"))
		}
	})
}
