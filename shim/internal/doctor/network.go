package doctor

import (
	"maps"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// examineProxyAuthFiles reads the network.proxy_auth_file of each profile that is in use, as a shim would.
func examineProxyAuthFiles(p *policy.Policy) []Finding {
	var findings []Finding
	for _, name := range slices.Sorted(maps.Keys(p.Backends())) {
		mode, settings, err := p.ProfileNetwork(name)
		if err != nil {
			continue
		}
		subject := "proxy of profile " + name
		credentials, err := admission.ReadProxyAuth(mode, &settings)
		if err != nil {
			findings = append(findings, fromMessage(subject, Problem, err.Error()))
		} else if credentials != "" {
			findings = append(findings, examineWriters(subject, settings.ProxyAuthFile))
		}
	}
	return findings
}
