package monitor

import (
	"fmt"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
)

// samplesPerWindow is how finely a rule on CPU looks at its time.
const samplesPerWindow = 10

// WatchCPU reads what the container has used, until Close.
func (m *Monitor) WatchCPU(spent func() backends.ResourceUsage) {
	if m == nil {
		return
	}
	// systemd removes a cgroup with its last process, and then the peaks are those last seen here.
	go m.every(5*time.Second, func() {
		m.note(spent())
		m.saveLogged()
	})
	for i := range m.Rules {
		rule := &m.Rules[i]
		if rule.Event != policy.EventCPU {
			continue
		}
		type sample struct {
			at  time.Time
			cpu time.Duration
		}
		samples := []sample{{time.Now(), spent().CPU}}
		go m.every(max(rule.Within/samplesPerWindow, 10*time.Millisecond), func() {
			now := sample{time.Now(), spent().CPU}
			if samples = append(samples, now); now.at.Sub(samples[0].at) < rule.Within {
				return
			}
			used := float64(now.cpu-samples[0].cpu) / float64(now.at.Sub(samples[0].at))
			if samples = samples[1:]; used < rule.CPUs {
				return
			}
			samples = []sample{now}
			record := audit.Record{Event: audit.Threshold}
			record.Detail = fmt.Sprintf("%.2f CPUs for %s", used, rule.Within)
			m.mu.Lock()
			defer m.mu.Unlock()
			m.act(rule, func() audit.Record { return record })
		})
	}
}

func (m *Monitor) every(interval time.Duration, do func()) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-ticks:
			do()
		case <-m.stop:
			return
		}
	}
}

func (m *Monitor) note(s backends.ResourceUsage) backends.ResourceUsage {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.spent = backends.ResourceUsage{PeakMemory: max(m.spent.PeakMemory, s.PeakMemory), CPU: max(m.spent.CPU, s.CPU)}
	return m.spent
}
