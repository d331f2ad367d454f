package doctor

import (
	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// hostMonitor is a backend whose monitoring depends on the host's kernel.
type hostMonitor interface {
	// MonitorShortfall says what is lost, and after a semicolon how to get it back. It is empty if nothing is.
	MonitorShortfall() string
}

// examineMonitoring tries the monitor of each such backend on which the policy has events watched.
func examineMonitoring(p *policy.Policy, all []backends.Backend) (findings []Finding) {
	for _, backend := range all {
		monitor, dependsOnHost := backend.(hostMonitor)
		if !dependsOnHost || !p.Monitors(backend.Name()) {
			continue
		}
		subject := "monitoring on " + backend.Name()
		if shortfall := monitor.MonitorShortfall(); shortfall != "" {
			findings = append(findings, failure(subject, Warning, shortfall))
		} else {
			findings = append(findings, Finding{Subject: subject, Status: OK, Message: "eBPF"})
		}
	}
	return findings
}
