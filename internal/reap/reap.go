// Package reap makes this process a child subreaper (PR_SET_CHILD_SUBREAPER), which reaps its orphaned descendants.
package reap

import (
	"fmt"
	"os"
	"os/signal"
	"sync"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

// Start makes the process a subreaper, and runs containerd's reaper. That calls wait4(2) on any PID, so from then on
// every child must be started and waited for through reaper.Default. Calls after the first do nothing.
var Start = sync.OnceValue(func() error {
	if err := reaper.SetSubreaper(1); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	sigchld := make(chan os.Signal, 1)
	signal.Notify(sigchld, unix.SIGCHLD)
	go func() {
		for range sigchld {
			if err := reaper.Reap(); err != nil {
				log.L.WithError(err).Error("reap children")
			}
		}
	}()
	return nil
})
