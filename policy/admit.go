package policy

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// admission is one request on its way through the checks.
type admission struct {
	*Request
	policy   *Policy
	profile  *profile
	host     *Host
	decision *Decision
	verdict  *Verdict

	overrides overrides
	floors    floors
	// process is the container's init, or an exec.
	process *specs.Process
	// shared are the namespaces that the container would share with the host, or with a container outside its pod.
	shared  []sharedNamespace
	files   *fileView
	program program
	binds   []bind
	client  *client
	guards  *guardSet
	// absentArchitectures are those that the chosen backend's kernel cannot run.
	absentArchitectures []specs.Arch
	// emptyAllowList is whether egress is none only because the allow-list allows nothing.
	emptyAllowList bool
	// unenforceableRule says why no backend can carry out the monitor's rules, if that is so.
	unenforceableRule string
}

// Admit decides a request. It reports every check that refuses, not just the first.
func (p *Policy) Admit(r *Request) *Decision {
	d := &Decision{request: r, protected: p.protected}
	a := &admission{Request: r, policy: p, profile: p.defaultProfile, decision: d, verdict: &d.Verdict}
	defer d.truncate()
	d.Profile = a.profile.Name
	a.checkShape()
	if !d.Admitted() {
		return d
	}

	a.profile, d.Rule = p.profileFor(r)
	d.profile = a.profile
	d.Profile = a.profile.Name
	d.Ephemeral = a.profile.Ephemeral
	d.SharedRootfs = a.profile.SharedRootfs
	d.Limits = a.profile.Limits
	a.host = r.Host.withDefaults(r)
	a.process = r.Spec.Process

	// The request is resolved, then checked, and only then tightened. A floor that removes something from the spec
	// must not hide from the checks that it was asked for.
	a.readAnnotations()
	a.combineTraits()
	a.resolveNamespaces()
	a.findGPUDevices()
	a.resolveSources()
	a.files = newFileView(r.Spec.Mounts, a.binds, a.host)
	a.resolveReadOnly()
	a.resolveMonitorRules()
	for _, check := range createChecks {
		check(a)
	}
	a.program = a.findProgram()
	a.findWasmLayer()
	a.chooseBackend()
	if !d.Admitted() {
		return d
	}
	spec := a.tighten()
	if !d.Admitted() {
		return d // Its seccomp profile could not be narrowed.
	}
	d.Spec = spec
	d.Setuid = a.profile.Setuid && !a.floors.leastPrivilege
	d.PodVolumes = a.podVolumes()
	d.ProjectedMounts = a.projectedMounts()
	d.ReadOnlyInSpec = a.readOnlyPathMounts()
	d.Submounts = a.writableSubmounts()
	a.resolveExclusive()
	a.flagPodWideLimits(a.Spec.Linux.Resources)
	a.flagUnreachableGPUSockets()
	a.flagPlatform()
	a.finishNetwork()
	if d.Capabilities.isEngine() && !a.isPause() {
		d.Module = a.programName()
		a.useWasmLayer()
	}
	return d
}

// AdmitExec decides an exec in the admitted container. It returns the process to run, or nil if it is refused.
func (d *Decision) AdmitExec(r *ExecRequest) (*specs.Process, Verdict) {
	var verdict Verdict
	a := d.followUp(&verdict)
	a.Logs = r.Logs
	a.process = r.Process
	a.host = r.Host.withDefaults(a.Request)
	a.checkSize("process", reflect.ValueOf(r.Process))
	if verdict.Admitted() {
		a.checkProcessShape(r.Process)
	}
	if !verdict.Admitted() {
		return nil, verdict
	}
	a.files = newRunningFileView(d.Spec.Mounts, a.host)
	for _, check := range execChecks {
		check(a)
	}
	verdict.truncate()
	if !verdict.Admitted() {
		return nil, verdict
	}
	process := a.tightenExec()
	return process, verdict
}

// AdmitUpdate decides an update of the admitted container's resources. It returns those to apply, or nil if the
// update is refused.
func (d *Decision) AdmitUpdate(resources *specs.LinuxResources) (*specs.LinuxResources, Verdict) {
	var verdict Verdict
	a := d.followUp(&verdict)
	a.checkSize("linux.resources", reflect.ValueOf(resources))
	if !verdict.Admitted() {
		return nil, verdict
	}
	a.checkDeviceRules(resources.Devices)
	a.checkCgroupSettings(resources)
	a.checkUpdateSupported(resources)
	updated := a.limitUpdate(resources)
	if verdict.Admitted() {
		a.checkPidsUpdate(updated)
	}
	if !verdict.Admitted() {
		return nil, verdict
	}
	a.flagPodWideLimits(resources)
	return updated, verdict
}

// followUp starts the admission of an exec or an update, under the profile and traits that the container got.
func (d *Decision) followUp(verdict *Verdict) *admission {
	request := *d.request
	return &admission{Request: &request, profile: d.profile, decision: d, verdict: verdict, floors: floorsOf(d.Traits)}
}

// refuse records a violation, which the profile may waive.
func (a *admission) refuse(check, format string, args ...any) {
	v := Violationf(check, format, args...)
	if waivable(check) && (a.profile.AuditOnly || slices.Contains(a.profile.Waive, check)) {
		a.verdict.Waived = append(a.verdict.Waived, v)
	} else {
		a.verdict.Violations = append(a.verdict.Violations, v)
	}
}

// changed records a difference between what was asked for and what will run.
func (a *admission) changed(format string, args ...any) {
	a.verdict.Changes = append(a.verdict.Changes, oneLine(shorten(fmt.Sprintf(format, args...))))
}
