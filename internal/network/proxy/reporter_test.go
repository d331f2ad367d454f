package proxy

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
)

func TestFloodIsRateLimitedAndDroppedAttemptsAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const attempts, seconds = 100_000, 100

		var sent reportLog
		r := newReporter(sent.send, false, false)
		for i := range attempts {
			r.report(network.Attempt{Action: network.Blocked, Name: fmt.Sprint("n", i)})
			time.Sleep(seconds * time.Second / attempts)
		}
		r.flush()

		accountedFor := 0
		for _, attempt := range sent.attempts() {
			accountedFor += attempt.Dropped
			if attempt.Action == network.Blocked {
				accountedFor++
			}
		}
		assert.Equal(t, attempts, accountedFor)
		assert.InDelta(t, reportBurst+seconds*reportsPerSecond, len(sent.reports), 2)
	})
}
