// Package doctor finds what keeps bulkhead from working on this node, and how to mend it.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// Status is how bad a Finding is.
type Status string

// The values of Status. With a Problem, some workload cannot run or is not isolated as it asks.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Problem Status = "problem"
)

// Finding is the result of one examination.
type Finding struct {
	Subject string `json:"subject"`
	Status  Status `json:"status"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
}

// Options say what to examine.
type Options struct {
	// Policy is empty for the one that the shim would find.
	Policy           string
	ContainerdConfig string
	Backends         []backends.Backend
	Dirs             backends.Dirs
	// Fix removes the leftovers that are found.
	Fix bool
}

// failure splits one of bulkhead's messages, which end with their fix.
func failure(subject string, status Status, message string) Finding {
	what, fix, _ := strings.Cut(message, "; ")
	return Finding{subject, status, what, fix}
}

// Examine looks at everything. Without o.Fix it leaves the node as it found it.
func Examine(ctx context.Context, o Options) []Finding {
	front, shim := examineShim()
	findings := []Finding{shim}
	runtimes, configFindings := examineContainerd(o.ContainerdConfig)
	findings = slices.Concat(findings, configFindings, examineLeftovers(ctx, o.Backends, o.Fix))

	if o.Policy != "" {
		o.Policy, _ = filepath.Abs(o.Policy)
	}
	paths := []string{admission.PolicyPath(o.Policy)}
	for _, r := range runtimes {
		if path := r.ConfigPath(); path != "" && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	for _, path := range paths {
		loaded, err := admission.LoadPolicy(path, o.Backends)
		if err != nil {
			findings = append(findings, failure("policy", Problem, err.Error()))
			continue
		}
		findings = append(findings, Finding{Subject: "policy", Status: OK, Message: loaded.Name()})
		for _, w := range loaded.Warnings() {
			findings = append(findings, failure("policy", Warning, w.String()))
		}
		findings = append(findings, examineAuditLog(loaded.AuditPath()))
		findings = append(findings, examineBackends(ctx, loaded.Policy, front, o.Backends)...)
		findings = append(findings, examineMonitoring(loaded.Policy, o.Backends)...)
	}
	return findings
}

// examineShim returns the front binary, wherever it could be found.
func examineShim() (front string, _ Finding) {
	front, err := exec.LookPath(invocation.FrontBinary)
	if err != nil {
		self, _ := os.Executable()
		return filepath.Join(filepath.Dir(self), invocation.FrontBinary),
			Finding{"shim", Problem, invocation.FrontBinary + " is not on PATH", "copy it and " + invocation.ResidentBinary + " to /usr/local/bin"}
	}
	actual, _ := filepath.EvalSymlinks(front)
	if _, err := exec.LookPath(filepath.Join(filepath.Dir(actual), invocation.ResidentBinary)); err != nil {
		return front, Finding{"shim", Problem, invocation.ResidentBinary + " is not beside " + actual, "copy it there"}
	}
	return front, Finding{Subject: "shim", Status: OK, Message: front}
}

func examineAuditLog(path string) Finding {
	// The shim makes whatever is missing.
	existing := path
	info, err := os.Lstat(existing)
	for errors.Is(err, fs.ErrNotExist) {
		existing = filepath.Dir(existing)
		info, err = os.Lstat(existing)
	}
	var disk unix.Statfs_t
	if err == nil {
		err = errors.Join(unix.Access(existing, unix.W_OK), unix.Statfs(existing, &disk))
	}
	const refusing = ", so every container is refused"
	switch {
	case err != nil:
		return Finding{"audit log", Problem, fmt.Sprintf("%s cannot be written (%v)", path, err), "run doctor as root, or change audit.path"}
	case existing == path && !info.Mode().IsRegular():
		return Finding{"audit log", Problem, path + " is not a regular file" + refusing, "remove it, or change audit.path"}
	case disk.Blocks > 0 && disk.Bfree == 0:
		return Finding{"audit log", Problem, "the disk of " + path + " is full" + refusing, "free some space, and rotate the log"}
	}
	return Finding{Subject: "audit log", Status: OK, Message: path}
}

// examineBackends tries each backend that a profile has. One that fails is
// only a warning if no profile has it first.
func examineBackends(ctx context.Context, p *policy.Policy, front string, all []backends.Backend) (findings []Finding) {
	preferred := map[string]bool{}
	for _, names := range p.Backends() {
		for i, name := range names {
			preferred[name] = preferred[name] || i == 0
		}
	}
	for _, name := range slices.Sorted(maps.Keys(preferred)) {
		settings, _ := p.Backend(name)
		finding := try(ctx, settings, front, all)
		if finding.Status == Problem && !preferred[name] {
			finding.Status = Warning
		}
		findings = append(findings, finding)
	}
	return findings
}
