package firecracker

import (
	"context"
	"encoding/binary"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

const never = 1000 * time.Hour

func TestAWriteBackEndsByItsLimits(t *testing.T) {
	for name, story := range map[string]struct {
		inPod bool
		// These count from the exit: when the guest stops saving files, closes the file server and finishes,
		// and when the container is sent SIGKILL.
		savesUntil, closesAt, finishesAt, killAt time.Duration
		// killedAt is when the host gives up on the guest.
		killedAt time.Duration
	}{
		"an hour of saving":            {false, time.Hour, never, time.Hour, never, never},
		"minutes of saving, killed":    {false, 4 * time.Minute, never, 4 * time.Minute, 0, never},
		"no saving":                    {false, 0, never, never, never, time.Minute},
		"no saving, killed":            {false, 0, never, never, 5 * time.Second, 15 * time.Second},
		"no file server, killed":       {false, 0, 0, never, 0, 15 * time.Second},
		"endless saving, killed":       {false, never, never, never, time.Minute, 6 * time.Minute},
		"no saving in a pod, killed":   {true, 0, never, never, 0, time.Minute},
		"a slow clean-up in a pod":     {true, 0, 0, 4 * time.Minute, 0, never},
		"an endless clean-up in a pod": {true, 0, 0, never, never, 5 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				control, server := net.Pipe()
				defer control.Close()
				var revoked atomic.Bool
				go func() {
					defer server.Close()
					for request := make([]byte, 1); time.Since(began) < story.closesAt; {
						if _, err := server.Read(request); err != nil {
							return
						}
						if request[0] == wire.ControlRevokeBinds {
							assert.Greater(t, time.Since(began), 15*time.Second)
							revoked.Store(true)
						}
						_ = binary.Write(server, binary.LittleEndian, uint64(min(time.Since(began), story.savesUntil)))
					}
				}()
				c := &container{machine: &machine{}, killed: make(chan struct{})}
				if story.inPod {
					c.pod = &container{}
				}
				defer time.AfterFunc(story.killAt, func() { close(c.killed) }).Stop()
				ctx, cancel := context.WithTimeout(t.Context(), story.finishesAt)
				defer cancel()

				err := watchWriteBack(ctx, control, c.killed, c.writeBackLimits())
				if story.killedAt == never {
					assert.NoError(t, err)
				} else {
					assert.Error(t, err)
					assert.InDelta(t, story.killedAt.Seconds(), time.Since(began).Seconds(), 1)
				}
				assert.Equal(t, story.closesAt == never, revoked.Load())
			})
		})
	}
}
