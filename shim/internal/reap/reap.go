// Package reap makes this process the one that collects its descendants' exits.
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

// Start makes the process a subreaper and runs containerd's reaper. From then
// on every child must be started and waited for through reaper.Default.
var Start = sync.OnceValue(func() error {
	if err := reaper.SetSubreaper(1); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			if err := reaper.Reap(); err != nil {
				log.L.WithError(err).Error("reap children")
			}
		}
	}()
	return nil
})
