package doctor

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/reap"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
)

// examineBackends tests each backend that a profile lists. A failure is only a warning if the backend is no profile's
// first choice, either of all or for Linux programs.
func (o Options) examineBackends(ctx context.Context, p *policy.Policy, frontPath string) []Finding {
	isFirstChoice := map[string]bool{}
	for _, names := range p.Backends() {
		// A profile may list an engine ahead of the backend that all its other images get.
		forLinux := slices.IndexFunc(names, func(name string) bool { return p.Capabilities(name).LinuxPrograms })
		for i, name := range names {
			isFirstChoice[name] = isFirstChoice[name] || i == 0 || i == forLinux
		}
	}

	var findings []Finding
	for _, name := range slices.Sorted(maps.Keys(isFirstChoice)) {
		finding := o.examineBackend(ctx, p, name, frontPath)
		if finding.Status == Problem && !isFirstChoice[name] {
			finding.Status = Warning
		}
		findings = append(findings, finding)
	}
	return findings
}

// examineBackend probes one backend, and then runs a test container on it.
func (o Options) examineBackend(ctx context.Context, p *policy.Policy, name, frontPath string) Finding {
	subject := "backend " + name
	// The backends wait for their child processes through the reaper.
	if err := reap.Start(); err != nil {
		return fromMessage(subject, Problem, err.Error())
	}

	settings, _ := p.Backend(name)
	backend := admission.FindBackend(o.Backends, name, settings.Shim != "")
	// A cached result may predate the operator's latest fix.
	if reprober, ok := backend.(backends.Reprober); ok {
		reprober.Reprobe()
	}
	program, status := admission.Probe(ctx, o.Backends, settings)
	if status.Problem != "" {
		return fromMessage(subject, Problem, status.Problem)
	}
	if os.Geteuid() != 0 {
		return problem(subject, "only root can try "+program, "run doctor with sudo")
	}

	start := time.Now()
	waived, err := o.runTrial(ctx, trial{
		backend:      settings,
		capabilities: p.Capabilities(name),
		program:      program,
		frontPath:    frontPath,
	})
	if err != nil {
		message := fmt.Sprintf("%s could not run a container: %v", program, err)
		return problem(subject, message, "correct what it reports, or reinstall it")
	}
	if len(waived) > 0 {
		return fromMessage(subject, Warning, waived[0].Message)
	}
	elapsed := time.Since(start).Round(time.Millisecond)
	message := fmt.Sprintf("%s ran a container in %s", program, elapsed)
	if settings.Platform != "" {
		message += " on the platform " + settings.Platform
	}
	if status.PassedOver != "" {
		message += " (passed over: " + status.PassedOver + ")"
	}
	return passed(subject, message)
}
