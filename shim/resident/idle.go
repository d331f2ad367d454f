package resident

import (
	"os"
	"sync"
	"time"
)

// A shim that has no container exits by itself, because containerd does not always send Shutdown. It sends none if it
// dies during Create, or if its own client cancels a Create or a Delete.
const (
	// connectTimeout is how long containerd has to connect to a shim that it has started.
	connectTimeout = 30 * time.Second
	// createTimeout is how long it then has to call Create.
	createTimeout = 2 * time.Minute
	// shutdownTimeout is how long it has to call Shutdown after the last container is gone.
	shutdownTimeout = 5 * time.Second
	// reconnectTimeout is how long a shim waits after its last client has disconnected.
	reconnectTimeout = 3 * time.Second

	// bundlePollInterval is how often an idle shim checks that its bundle still exists. If containerd fails to store
	// the shim's address, it removes the bundle and tells the shim nothing.
	bundlePollInterval = 3 * time.Second
)

// idleTimer decides when a shim that has no container should exit.
type idleTimer struct {
	bundle string
	// expired receives a value when the time is up. The receiver must check again that there is no container.
	expired chan struct{}

	mu           sync.Mutex
	timer        *time.Timer
	deadline     time.Time
	busy         bool
	hadContainer bool
	clients      int
	hadClient    bool
}

func newIdleTimer(bundle string) *idleTimer {
	t := &idleTimer{bundle: bundle, expired: make(chan struct{}, 1)}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(bundlePollInterval, t.check)
	t.restart()
	return t
}

// setBusy tells the timer whether the shim has a container.
func (t *idleTimer) setBusy(busy bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.busy = busy
	t.hadContainer = true
	t.restart()
}

// addClients tells the timer that a client has connected or disconnected.
func (t *idleTimer) addClients(change int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.clients += change
	t.hadClient = true
	t.restart()
}

// restart sets the deadline for the current state. The caller must hold mu.
func (t *idleTimer) restart() {
	if t.busy {
		t.timer.Stop()
		return
	}
	t.deadline = time.Now().Add(t.timeout())
	t.scheduleCheck()
}

func (t *idleTimer) timeout() time.Duration {
	switch {
	case !t.hadClient:
		return connectTimeout
	case t.clients == 0:
		return reconnectTimeout
	case t.hadContainer:
		return shutdownTimeout
	default:
		return createTimeout
	}
}

func (t *idleTimer) scheduleCheck() {
	t.timer.Reset(min(time.Until(t.deadline), bundlePollInterval))
}

func (t *idleTimer) check() {
	_, bundleErr := os.Stat(t.bundle)

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.busy {
		return
	}
	// After a Delete, containerd removes the bundle before it calls Shutdown.
	bundleDropped := bundleErr != nil && !t.hadContainer
	if !bundleDropped && time.Now().Before(t.deadline) {
		t.scheduleCheck()
		return
	}

	select {
	case t.expired <- struct{}{}:
	default:
	}
}
