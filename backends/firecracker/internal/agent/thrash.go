package agent

import (
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
)

// endThrashing sees to it that a container which has used up its memory runs out of it.
//
// The kernel kills only once it can drop no page. Until then a program's own code is
// dropped and read again, and through the file server that can go on for good.
func (c *container) endThrashing() {
	const seconds = 5
	var last cgroup.Pressure
	for spell := 0; ; {
		select {
		case <-c.first.done:
			return
		case <-time.After(time.Second):
		}
		c.limits.Lock()
		now := c.cgroup.Pressure()
		if spell++; !now.ThrashedSince(last) {
			spell = 0
		} else if spell == seconds {
			spell, _ = 0, c.cgroup.TriggerOOM(now)
		}
		last = now
		c.limits.Unlock()
	}
}
