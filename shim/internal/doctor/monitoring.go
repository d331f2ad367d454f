package doctor

import "github.com/bulkhead-runtime/bulkhead/policy"

// hostMonitor is a backend whose monitoring depends on features of the host's kernel.
type hostMonitor interface {
	// MonitorShortfall says what monitoring cannot do on this host and, after a semicolon, how to fix that.
	// It returns "" if monitoring works fully.
	MonitorShortfall() string
}

// examineMonitoring checks each hostMonitor on which the policy monitors events.
func (o Options) examineMonitoring(p *policy.Policy) []Finding {
	var findings []Finding
	for _, backend := range o.Backends {
		monitor, ok := backend.(hostMonitor)
		if !ok || !p.Monitors(backend.Name()) {
			continue
		}
		subject := "monitoring on " + backend.Name()
		shortfall := monitor.MonitorShortfall()
		if shortfall == "" {
			findings = append(findings, passed(subject, "eBPF"))
		} else {
			findings = append(findings, fromMessage(subject, Warning, shortfall))
		}
	}
	return findings
}
