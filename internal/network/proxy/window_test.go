package proxy

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLargeWindowsAreSharedOutAndTakenBackWhenIdle(t *testing.T) {
	pool := newWindowPool(64 << 20)
	require.EqualValues(t, 16<<20, cap(pool.taken)*pool.size)

	var windows []*window
	for range cap(pool.taken) + 1 {
		sender, conn := connectedPair(t)
		socket, err := conn.SyscallConn()
		require.NoError(t, err)
		windows = append(windows, pool.open(socket))

		// Only the first one has data waiting.
		if len(windows) == 1 {
			_, err := sender.Write([]byte("stalled"))
			require.NoError(t, err)
		}
	}
	stalled, idle, last := windows[0], windows[1], windows[len(windows)-1]

	assert.False(t, stalled.use(growAfter-1))
	for _, w := range windows {
		assert.Equal(t, w != last, w.use(growAfter))
	}
	for range 2 {
		stalled.shrinkIfIdle()
		idle.shrinkIfIdle()
	}
	assert.True(t, last.use(0))
	assert.True(t, stalled.use(0))
	assert.False(t, idle.use(growAfter))

	stalled.release()
	stalled.release()
	assert.Len(t, pool.taken, cap(pool.taken)-1)
}
