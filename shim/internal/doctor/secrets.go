package doctor

import (
	"maps"
	"os"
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
			findings = append(findings, examineWriters(subject, path))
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

// examineWriters warns of a usable file that others can change. The shim takes it, since a key is often rotated by an agent
// that has a user of its own.
func examineWriters(subject, path string) Finding {
	info, err := os.Stat(path)
	if err == nil {
		err = admission.CheckWriters("the file", path, info)
	}
	if err != nil {
		return fromMessage(subject, Warning, err.Error())
	}
	return passed(subject, path)
}
