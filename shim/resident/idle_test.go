package resident

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnIdleShimExitsAfterTheTimeoutForItsState(t *testing.T) {
	for name, c := range map[string]struct {
		history func(*testing.T, *idleTimer)
		want    time.Duration
	}{
		"containerd never connects": {
			history: func(*testing.T, *idleTimer) {},
			want:    connectTimeout,
		},
		"containerd never calls Create": {
			history: func(_ *testing.T, timer *idleTimer) { timer.addClients(1) },
			want:    createTimeout,
		},
		"containerd disconnects before Create": {
			history: func(_ *testing.T, timer *idleTimer) {
				timer.addClients(1)
				timer.addClients(-1)
			},
			want: reconnectTimeout,
		},
		"containerd never calls Shutdown": {
			history: func(t *testing.T, timer *idleTimer) {
				timer.addClients(1)
				timer.setBusy(true)
				timer.setBusy(false)
				require.NoError(t, os.Remove(timer.bundle))
			},
			want: shutdownTimeout,
		},
		"containerd drops the bundle": {
			history: func(t *testing.T, timer *idleTimer) {
				timer.addClients(1)
				require.NoError(t, os.Remove(timer.bundle))
			},
			want: bundlePollInterval,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				timer := newIdleTimer(t.TempDir())
				c.history(t, timer)

				began := time.Now()
				<-timer.expired
				assert.Equal(t, c.want, time.Since(began))
			})
		})
	}
}

func TestAShimWithAContainerOutlastsContainerd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		timer := newIdleTimer(t.TempDir())
		timer.addClients(1)
		timer.setBusy(true)
		timer.addClients(-1)

		time.Sleep(24 * time.Hour)
		assert.Empty(t, timer.expired)

		timer.setBusy(false)
		time.Sleep(reconnectTimeout)
		synctest.Wait()
		assert.Len(t, timer.expired, 1)
	})
}
