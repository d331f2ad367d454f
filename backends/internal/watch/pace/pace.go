// Package pace bounds the CPU time that the shim spends on a container's events.
//
// The shim is outside the container's cgroup, so the kernel does not do that. A reader that has
// used up its budget sleeps, and each backend then makes the workload wait for the reader.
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
	// share is the part of the container's CPU limit that its readers may use. The rest is left
	// for the garbage collector, whose threads are not measured.
	share = 0.5
	// burst is how much unused time a budget keeps.
	burst = time.Second
	// minSleep keeps the cost of waking up small beside the work between two sleeps.
	minSleep = 10 * time.Millisecond
	// defaultPeriod is the kernel's CFS period, in microseconds.
	defaultPeriod = 100_000
)

// Budget is the CPU time of one container's readers. A nil one has no limit.
type Budget struct {
	cpus   float64
	lifted chan struct{}
	lift   sync.Once

	mu sync.Mutex
	// paidAt is when the budget will have earned all the time that has been used.
	paidAt time.Time
}

// For returns the budget for a container, which is nil if that has no CPU limit.
func For(spec *specs.Spec) *Budget {
	resources := spec.Linux.Resources
	if resources == nil || resources.CPU == nil || resources.CPU.Quota == nil || *resources.CPU.Quota <= 0 {
		return nil
	}
	var period uint64
	if resources.CPU.Period != nil {
		period = *resources.CPU.Period
	}
	limit := float64(*resources.CPU.Quota) / float64(cmp.Or(period, defaultPeriod))
	return &Budget{cpus: limit * share, lifted: make(chan struct{})}
}

// Lift ends the limit, so that the last events of a container that has exited are read at once.
func (b *Budget) Lift() {
	if b != nil {
		b.lift.Do(func() { close(b.lifted) })
	}
}

// spend charges CPU time to the budget, and sleeps while that is overdrawn.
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

// Meter charges one goroutine's CPU time to a Budget. A nil one does nothing.
type Meter struct {
	budget *Budget
	last   time.Duration
}

// Meter locks the calling goroutine to its thread, whose clock it reads. That goroutine must call Stop.
func (b *Budget) Meter() *Meter {
	if b == nil {
		return nil
	}
	runtime.LockOSThread()
	return &Meter{budget: b, last: threadTime()}
}

// Charge adds the time used since the last call, and sleeps if the budget is overdrawn.
func (m *Meter) Charge() {
	if m == nil {
		return
	}
	now := threadTime()
	used := now - m.last
	m.last = now
	m.budget.spend(used)
}

// Stop releases the thread.
func (m *Meter) Stop() {
	if m != nil {
		runtime.UnlockOSThread()
	}
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // It fails only for an unknown clock.
	return time.Duration(now.Nano())
}
