package admission

import (
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// ExecTarget is the running container that an exec asks to enter.
type ExecTarget struct {
	Plan   *policy.Plan
	Bundle string
	// Root is the host path of the container's root, and Pid is the host PID of its init.
	Root string
	Pid  int
}

// ExecResult is the decision about an exec.
type ExecResult struct {
	policy.Verdict
	// Process is the process to run. It is nil unless the exec is admitted.
	Process *specs.Process

	resolver mounts.Resolver
}

// Locate returns where a host path led when it was checked.
func (r *ExecResult) Locate(path string) string {
	return r.resolver.Locate(path).Path
}

// AdmitExec decides an Exec. streams holds the paths or URIs of the process's stdin, stdout and stderr.
func (a *Admitter) AdmitExec(target ExecTarget, process *specs.Process, streams []string) *ExecResult {
	r := &ExecResult{}
	root, err := target.openRoot()
	if err != nil {
		r.Violations = []policy.Violation{policy.Violationf("path.unresolved",
			"the container's root cannot be opened (%s); start the container again", err.Error())}
		return r
	}
	defer root.Close()

	host := a.host(&r.resolver, map[int]*mounts.Source{policy.RootFS: root}, target.Bundle)
	r.Process, r.Verdict = target.Plan.AdmitExec(&policy.ExecRequest{Process: process, Logs: streams, Host: host})
	refuseIfUnresolved(&r.resolver, &r.Verdict)
	if !r.Admitted() {
		r.Process = nil
		return r
	}
	clampOOMScoreAdj(r.Process)
	return r
}

func (t ExecTarget) openRoot() (*mounts.Source, error) {
	if t.Plan.Backend.Isolation == policy.IsolationContainer {
		return mounts.OpenProcessRoot(t.Pid)
	}
	// The mounts inside a gVisor sandbox or a VM are not visible from the host. Only the image is.
	return mounts.Open(t.Root, false)
}
