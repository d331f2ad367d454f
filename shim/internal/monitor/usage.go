package monitor

import (
	"fmt"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

const (
	// usageInterval is how often the resource usage is read, and the count for MaxLog is stored.
	usageInterval = 5 * time.Second
	// A CPU rule takes samplesPerWindow samples during its window, but no more than one every minSampleInterval.
	samplesPerWindow  = 10
	minSampleInterval = 10 * time.Millisecond
)

// WatchCPU starts to sample the container's resource usage and to enforce the CPU rules. Close stops it.
func (m *Monitor) WatchCPU(readUsage func() backends.ResourceUsage) {
	if m == nil {
		return
	}
	// systemd removes a cgroup when its last process exits. The last readings taken here are then all that is left.
	go m.every(usageInterval, func() {
		m.updateUsage(readUsage())
		m.saveLogged()
	})
	for i := range m.Rules {
		if m.Rules[i].Event == policy.EventCPU {
			m.watchCPURule(&m.Rules[i], readUsage)
		}
	}
}

// cpuSample is the container's cumulative CPU time at one moment.
type cpuSample struct {
	at  time.Time
	cpu time.Duration
}

// watchCPURule triggers a rule whenever the average CPU usage over its sliding window reaches its threshold.
func (m *Monitor) watchCPURule(rule *policy.MonitorRule, readUsage func() backends.ResourceUsage) {
	takeSample := func() cpuSample { return cpuSample{at: time.Now(), cpu: readUsage().CPU} }
	window := []cpuSample{takeSample()}
	interval := max(rule.Within/samplesPerWindow, minSampleInterval)

	go m.every(interval, func() {
		oldest, newest := window[0], takeSample()
		window = append(window, newest)
		elapsed := newest.at.Sub(oldest.at)
		if elapsed < rule.Within {
			return
		}
		cpus := float64(newest.cpu-oldest.cpu) / float64(elapsed)
		if cpus < rule.CPUs {
			window = window[1:]
			return
		}
		// The rule can trigger again only after another whole window.
		window = []cpuSample{newest}
		m.triggerCPURule(rule, cpus)
	})
}

func (m *Monitor) triggerCPURule(rule *policy.MonitorRule, cpus float64) {
	record := audit.Record{Event: audit.Threshold}
	record.Detail = fmt.Sprintf("%.2f CPUs for %s", cpus, rule.Within)

	m.mu.Lock()
	defer m.mu.Unlock()
	m.logAndEnforce(rule, func() audit.Record { return record })
}

// every calls do once per interval, until Close.
func (m *Monitor) every(interval time.Duration, do func()) {
	ticks := time.Tick(interval)
	for {
		select {
		case <-ticks:
			do()
		case <-m.stop:
			return
		}
	}
}

// updateUsage merges a reading into the highest values seen so far, and returns those.
func (m *Monitor) updateUsage(reading backends.ResourceUsage) backends.ResourceUsage {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.usage.PeakMemory = max(m.usage.PeakMemory, reading.PeakMemory)
	m.usage.CPU = max(m.usage.CPU, reading.CPU)
	return m.usage
}
