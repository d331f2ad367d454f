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

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

const never = 1000 * time.Hour

func TestAGuestIsKilledWhenItsWriteBackExceedsALimit(t *testing.T) {
	for name, test := range map[string]struct {
		inPod bool
		// These times count from the container's exit. They say when the guest stops saving files, closes the file
		// server and finishes, and when the container is sent SIGKILL.
		savesUntil, closesAt, finishesAt, killAt time.Duration
		// vmKilledAt is when the host is expected to kill the VM.
		vmKilledAt time.Duration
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
				started := time.Now()
				control, server := net.Pipe()
				defer control.Close()
				var revoked atomic.Bool
				go func() {
					defer server.Close()
					for request := make([]byte, 1); time.Since(started) < test.closesAt; {
						if _, err := server.Read(request); err != nil {
							return
						}
						if request[0] == protocol.ControlRevokeBinds {
							assert.Greater(t, time.Since(started), 15*time.Second)
							revoked.Store(true)
						}
						_ = binary.Write(server, binary.LittleEndian, uint64(min(time.Since(started), test.savesUntil)))
					}
				}()

				c := &container{machine: &machine{}, killed: make(chan struct{})}
				if test.inPod {
					c.pause = &container{}
				}
				kill := time.AfterFunc(test.killAt, func() { close(c.killed) })
				defer kill.Stop()
				ctx, cancel := context.WithTimeout(t.Context(), test.finishesAt)
				defer cancel()

				err := watchWriteBack(ctx, control, c.killed, c.writeBackLimits())
				if test.vmKilledAt == never {
					assert.NoError(t, err)
				} else {
					assert.Error(t, err)
					assert.InDelta(t, test.vmKilledAt.Seconds(), time.Since(started).Seconds(), 1)
				}
				assert.Equal(t, test.closesAt == never, revoked.Load())
			})
		})
	}
}
