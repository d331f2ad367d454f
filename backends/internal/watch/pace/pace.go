// Package pace bounds the CPU time that the shim spends on a container's events.
//
// The shim is outside the container's cgroup, so the kernel does not bound that time. An event reader that has used up
// its budget sleeps, and each monitoring mechanism then makes the workload wait for the reader.
package pace

import (
	"cmp"
	"runtime"
	"sync"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const (
	// readerShare is the fraction of the container's CPU limit that its readers may use. The rest is left for the
	// garbage collector, whose threads are not measured.
	readerShare = 0.5
	// burst is the longest idle time for which a budget saves up CPU time.
	burst = time.Second
	// minSleep keeps the cost of waking up small compared with the work between two sleeps.
	minSleep = 10 * time.Millisecond
	// defaultPeriod is the kernel's default CFS period, in microseconds.
	defaultPeriod = 100_000
)

// Budget is a token bucket of CPU time, which one container's event readers share. A nil Budget has no limit.
type Budget struct {
	// cpus is the rate at which the bucket fills, in seconds of CPU time per second.
	cpus float64
	// lifted is closed by Lift.
	lifted   chan struct{}
	liftOnce sync.Once

	mu sync.Mutex
	// paidAt is when the bucket will have refilled by all the CPU time that has been used.
	paidAt time.Time
}

// For returns the budget for a container, or nil if the container has no CPU limit.
func For(spec *specs.Spec) *Budget {
	resources := spec.Linux.Resources
	if resources == nil || resources.CPU == nil || resources.CPU.Quota == nil || *resources.CPU.Quota <= 0 {
		return nil
	}

	var period uint64
	if resources.CPU.Period != nil {
		period = *resources.CPU.Period
	}
	cpus := float64(*resources.CPU.Quota) / float64(cmp.Or(period, defaultPeriod))
	return &Budget{cpus: cpus * readerShare, lifted: make(chan struct{})}
}

// Lift removes the limit, so that the last events of a container that has exited are read at once.
func (b *Budget) Lift() {
	if b != nil {
		b.liftOnce.Do(func() { close(b.lifted) })
	}
}

// spend charges CPU time to the budget, and sleeps until the budget has refilled by that much.
func (b *Budget) spend(used time.Duration) {
	b.mu.Lock()
	if oldest := time.Now().Add(-burst); b.paidAt.Before(oldest) {
		b.paidAt = oldest
	}
	b.paidAt = b.paidAt.Add(time.Duration(float64(used) / b.cpus))
	debt := time.Until(b.paidAt)
	b.mu.Unlock()

	if debt < minSleep {
		return
	}
	select {
	case <-time.After(debt):
	case <-b.lifted:
	}
}

// Meter charges one goroutine's CPU time to a Budget. The methods of a nil Meter do nothing.
type Meter struct {
	budget *Budget
	// last is the thread's CPU time at the previous charge.
	last time.Duration
}

// Meter starts to measure the calling goroutine. It locks the goroutine to its thread, because it reads that thread's
// CPU clock. The same goroutine must call Stop.
func (b *Budget) Meter() *Meter {
	if b == nil {
		return nil
	}
	runtime.LockOSThread()
	return &Meter{budget: b, last: threadCPUTime()}
}

// Charge spends the CPU time that was used since the last call, and sleeps if the budget is used up.
func (m *Meter) Charge() {
	if m == nil {
		return
	}
	now := threadCPUTime()
	used := now - m.last
	m.last = now
	m.budget.spend(used)
}

// Stop unlocks the goroutine from its thread.
func (m *Meter) Stop() {
	if m != nil {
		runtime.UnlockOSThread()
	}
}

func threadCPUTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // It fails only for an unknown clock.
	return time.Duration(now.Nano())
}
