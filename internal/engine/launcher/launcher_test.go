package launcher

import (
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestDenoStartsWithOnlyTheHarmlessVariables(t *testing.T) {
	startup, later := splitEnv([]string{
		"TZ=UTC", "LD_PRELOAD=/a.so", "DENO_V8_FLAGS=--x", "NODE_OPTIONS=-r a", "KEY=1", "KEY=a=b", "HOME=/root", "=x", "bare",
	})
	assert.Subset(t, startup, []string{"TZ=UTC", "HOME=/root"})
	assert.Len(t, startup, len(denoEnv)+len(denoDefaults)+1)
	assert.Equal(t, map[string]string{"LD_PRELOAD": "/a.so", "DENO_V8_FLAGS": "--x", "NODE_OPTIONS": "-r a", "KEY": "a=b"}, later)
}

func TestTheEngineIsNeverRoot(t *testing.T) {
	process := &specs.Process{Capabilities: &specs.LinuxCapabilities{Effective: []string{"CAP_SYS_ADMIN", "CAP_DAC_OVERRIDE"}}}
	user, capabilities := credentials(process)
	assert.EqualValues(t, nobody, user.UID)
	assert.Equal(t, []int{unix.CAP_DAC_OVERRIDE}, capabilities)

	process.User.UID = 1000
	user, capabilities = credentials(process)
	assert.EqualValues(t, 1000, user.UID)
	assert.Empty(t, capabilities)
}

func TestTheCacheKeyCoversTheComponentAndItsTarget(t *testing.T) {
	keys := map[string]bool{}
	for _, input := range [][2]string{{"a", "bc"}, {"ab", "c"}, {"a", "bd"}, {"b", "bc"}} {
		key, err := cacheKey(input[0], strings.NewReader(input[1]))
		require.NoError(t, err)
		keys[key] = true
	}
	assert.Len(t, keys, 4)

	first, err := describeTarget("launcher.go")
	require.NoError(t, err)
	second, err := describeTarget("cache.go")
	require.NoError(t, err)
	assert.NotEqual(t, first, second)
	assert.Regexp(t, `\b(sse2|asimd)\b`, first)
}

func TestTheCompilersOutputIsBounded(t *testing.T) {
	var output strings.Builder
	writer := &boundedWriter{to: &output, left: 4}
	_, err := writer.Write([]byte("abcd"))
	require.NoError(t, err)
	_, err = writer.Write([]byte("e"))
	require.ErrorIs(t, err, errTooLarge)
	assert.Equal(t, "abcd", output.String())
}
