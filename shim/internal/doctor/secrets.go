package doctor

import (
	"maps"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// examineSecretFiles reads the secrets' files and the network.ca_file of each profile that is in use, as a shim would.
func examineSecretFiles(p *policy.Policy) []Finding {
	var findings []Finding
	report := func(subject, path string, err error) {
		if err != nil {
			findings = append(findings, fromMessage(subject, Problem, err.Error()))
		} else {
			findings = append(findings, passed(subject, path))
		}
	}

	for _, name := range slices.Sorted(maps.Keys(p.Backends())) {
		_, settings, err := p.ProfileNetwork(name)
		if err != nil || !settings.Intercepts() {
			continue
		}
		for _, entry := range settings.Secrets {
			if entry.File != "" {
				_, err := admission.ReadSecret(entry)
				report("secret of profile "+name, entry.File, err)
			}
		}
		if settings.CAFile != "" {
			_, err := admission.ReadRoots(settings.CAFile)
			report("ca_file of profile "+name, settings.CAFile, err)
		}
	}
	return findings
}
