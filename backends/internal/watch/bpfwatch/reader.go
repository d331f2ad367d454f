package bpfwatch

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
)

const (
	// ringSize has room for some 8,000 events, or three of the longest command lines.
	ringSize = 2 << 20
	// batchDelay lets events gather, since a wake-up for each would cost more than the event did.
	batchDelay = 2 * time.Millisecond
	// A busy reader looks at its budget and at the counts of lost events after so many records.
	recordsPerCheck = 256
)

// container is struct container in bpf/report.h.
type container struct {
	Kinds          uint32
	RuntimeFilters uint32
	Lost           [len(kinds)]uint64
	Owner          int64
}

// Watch reads the events of one container.
type Watch struct {
	programs *Programs
	cgroupID uint64
	ring     *ebpf.Map
	reader   *ringbuf.Reader
	root     *root
	report   func(backends.Event)
	budget   *pace.Budget
	// lost is how many events of each kind have been reported as lost.
	lost [len(kinds)]uint64
	done chan struct{}
}

// Watch starts to report the given events of the container whose init is pid. It sees the tasks
// in that container's cgroup that have a seccomp filter more than this process has. The runtime
// loads the container's filter last, so what it does to set up init or an exec is left out.
func (p *Programs) Watch(pid int, events []string, budget *pace.Budget, report func(backends.Event)) (_ *Watch, err error) {
	settings, err := settingsFor(events)
	if err != nil {
		return nil, err
	}
	group, err := cgroup.Of(pid)
	if err != nil {
		return nil, err
	}
	w := &Watch{programs: p, report: report, budget: budget, done: make(chan struct{})}
	w.cgroupID, err = group.ID()
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			w.release()
		}
	}()
	w.root, err = openRoot(pid)
	if err != nil {
		return nil, err
	}
	w.ring, err = ebpf.NewMap(&ebpf.MapSpec{Name: "bulkhead_events", Type: ebpf.RingBuf, MaxEntries: ringSize})
	if err != nil {
		return nil, err
	}
	w.reader, err = ringbuf.NewReader(w.ring)
	if err != nil {
		return nil, err
	}

	p.removeOrphans()
	err = p.containers.Update(w.cgroupID, settings, ebpf.UpdateNoExist)
	if errors.Is(err, ebpf.ErrKeyExist) {
		return nil, errors.New("another monitored container has the same cgroup; give each its own")
	}
	if err != nil {
		return nil, err
	}
	if err := p.rings.Put(w.cgroupID, w.ring); err != nil {
		p.remove(w.cgroupID)
		return nil, err
	}
	go w.read()
	return w, nil
}

func settingsFor(events []string) (container, error) {
	filters, err := ownSeccompFilters()
	if err != nil {
		return container{}, err
	}
	settings := container{RuntimeFilters: filters, Owner: int64(os.Getpid())}
	for bit, kind := range kinds {
		if slices.Contains(events, kind) {
			settings.Kinds |= 1 << bit
		}
	}
	return settings, nil
}

// ownSeccompFilters is more than zero on a host that is itself a container.
func ownSeccompFilters() (uint32, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "\nSeccomp_filters:\t")
	digits, _, _ := strings.Cut(rest, "\n")
	filters, err := strconv.ParseUint(digits, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("read Seccomp_filters in /proc/self/status: %w", err)
	}
	return uint32(filters), nil
}

// removeOrphans frees the ring buffers of shims that have crashed. Only ESRCH counts: to take a
// shim for dead by mistake would leave its container unwatched.
func (p *Programs) removeOrphans() {
	var orphans []uint64
	var id uint64
	var settings container
	for entries := p.containers.Iterate(); entries.Next(&id, &settings); {
		if errors.Is(unix.Kill(int(settings.Owner), 0), unix.ESRCH) {
			orphans = append(orphans, id)
		}
	}
	for _, id := range orphans {
		p.remove(id)
	}
}

func (p *Programs) remove(cgroupID uint64) {
	_ = p.rings.Delete(cgroupID)
	_ = p.containers.Delete(cgroupID)
}

// read returns once Close has flushed the ring buffer.
func (w *Watch) read() {
	defer close(w.done)
	meter := w.budget.Meter()
	defer meter.Stop()
	defer w.reportLost()

	events := newAssembler(w.root.resolve)
	var record ringbuf.Record
	for count := 1; w.reader.ReadInto(&record) == nil; count++ {
		event, complete := events.add(record.RawSample)
		if complete {
			w.report(event)
		}
		idle := record.Remaining == 0
		if idle {
			time.Sleep(batchDelay)
		}
		if idle || count%recordsPerCheck == 0 {
			w.reportLost()
			meter.Charge()
		}
	}
}

// reportLost reports the events that found the ring buffer full.
func (w *Watch) reportLost() {
	var now container
	if w.programs.containers.Lookup(w.cgroupID, &now) != nil {
		return
	}
	for i, kind := range kinds {
		if fresh := now.Lost[i] - w.lost[i]; fresh > 0 {
			w.report(backends.Event{Kind: kind, Lost: int(fresh)}) //nolint:gosec // It counts system calls.
		}
	}
	w.lost = now.Lost
}

// Close reports the events that are left, and stops watching. The container's processes must have ended.
func (w *Watch) Close() {
	w.budget.Lift()
	_ = w.reader.Flush()
	<-w.done
	w.programs.remove(w.cgroupID)
	w.release()
}

func (w *Watch) release() {
	if w.reader != nil {
		_ = w.reader.Close()
	}
	_ = w.ring.Close()
	w.root.close()
}
