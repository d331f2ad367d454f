package doctor

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/ctdconfig"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// examineContainerd returns bulkhead's runtimes in the configuration, and what it makes of them.
func examineContainerd(file string) (ours []ctdconfig.Runtime, findings []Finding) {
	config, err := ctdconfig.Load(file)
	if err != nil {
		return nil, []Finding{{"containerd", Problem, err.Error(), "correct the file, or name another with --containerd-config"}}
	}
	for _, name := range slices.Sorted(maps.Keys(config.Runtimes)) {
		if r := config.Runtimes[name]; strings.Contains(r.Type, "bulkhead") {
			ours, findings = append(ours, r), append(findings, examineRuntime(name, r)...)
		}
	}
	switch {
	case len(ours) > 0 && config.CRIOff:
		findings = append(findings, Finding{"containerd", Warning, "CRI is turned off, so Kubernetes cannot use any runtime", "remove it from disabled_plugins in " + file})
	case len(ours) == 0:
		findings = append(findings, Finding{"containerd", Warning, "bulkhead is not among CRI's runtimes; ctr, nerdctl and Docker do not need that, but Kubernetes does",
			fmt.Sprintf("run bulkhead install, or add this to %s; then restart containerd:\n%s\nruntime_type = %q\n%s",
				file, ctdconfig.RuntimeTable(ctdconfig.Plugin(config.Version), "bulkhead"), invocation.RuntimeName, ctdconfig.AnnotationsLine)})
	}
	return ours, findings
}

func examineRuntime(name string, r ctdconfig.Runtime) (findings []Finding) {
	subject := "containerd runtime " + name
	passes := func(key string) bool {
		return slices.ContainsFunc(r.PodAnnotations, func(pattern string) bool {
			ok, _ := path.Match(pattern, key)
			return ok
		})
	}
	setList := "set " + ctdconfig.AnnotationsLine + " under " + r.Table + ", and restart containerd"
	if !strings.HasPrefix(r.Type, "io.containerd.") || !strings.HasSuffix(r.Type, ".v1") {
		findings = append(findings, Finding{subject, Problem, r.Type + " is not a runtime name", fmt.Sprintf("set runtime_type = %q", invocation.RuntimeName)})
	}
	if dropped := slices.DeleteFunc([]string{policy.AnnotationBackend, policy.AnnotationTraits, policy.AnnotationEgress}, passes); len(dropped) > 0 {
		findings = append(findings, Finding{subject, Problem, "containerd drops " + strings.Join(dropped, ", ") + ", so a pod that asks for more isolation does not get it", setList})
	} else if !passes("io.bulkhead.mistyped") {
		findings = append(findings, Finding{subject, Warning, "containerd drops a mistyped io.bulkhead annotation before bulkhead can refuse it", setList})
	} else if passes("example") {
		findings = append(findings, Finding{subject, Warning, "containerd passes on every annotation, so a pod's author can meet any rule that matches one", setList})
	}
	if r.Options != nil {
		findings = append(findings, Finding{subject, Warning, "with an options table, containerd cannot start pods with hostUsers: false",
			"remove the table, and keep the policy in /etc/bulkhead/policy.toml"})
	}
	if findings == nil {
		return []Finding{{Subject: subject, Status: OK, Message: r.Type + ", with bulkhead's annotations"}}
	}
	return findings
}
