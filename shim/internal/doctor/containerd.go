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

// examineContainerd checks bulkhead's runtime handlers in containerd's configuration, and returns them too.
func examineContainerd(configPath string) (handlers []ctdconfig.Runtime, findings []Finding) {
	const subject = "containerd"
	config, err := ctdconfig.Load(configPath)
	if err != nil {
		const fix = "correct the file, or name another with --containerd-config"
		return nil, []Finding{problem(subject, err.Error(), fix)}
	}

	for _, name := range slices.Sorted(maps.Keys(config.Runtimes)) {
		handler := config.Runtimes[name]
		if strings.Contains(handler.Type, "bulkhead") {
			handlers = append(handlers, handler)
			findings = append(findings, examineHandler(name, handler)...)
		}
	}

	switch {
	case len(handlers) == 0:
		findings = append(findings, warning(subject,
			"bulkhead is not among CRI's runtimes; ctr, nerdctl and Docker do not need that, but Kubernetes does",
			missingHandlerFix(configPath, config.Version)))
	case config.CRIOff:
		findings = append(findings, warning(subject,
			"CRI is turned off, so Kubernetes cannot use any runtime",
			"remove it from disabled_plugins in "+configPath))
	}
	return handlers, findings
}

// missingHandlerFix returns an instruction, followed by the TOML that registers bulkhead.
func missingHandlerFix(configPath string, version int) string {
	return strings.Join([]string{
		"run bulkhead install, or add this to " + configPath + "; then restart containerd:",
		ctdconfig.RuntimeTable(ctdconfig.Plugin(version), "bulkhead"),
		fmt.Sprintf("runtime_type = %q", invocation.RuntimeName),
		ctdconfig.AnnotationsLine,
	}, "\n")
}

func examineHandler(name string, handler ctdconfig.Runtime) []Finding {
	subject := "containerd runtime " + name
	var findings []Finding
	if !strings.HasPrefix(handler.Type, "io.containerd.") || !strings.HasSuffix(handler.Type, ".v1") {
		findings = append(findings, problem(subject,
			handler.Type+" is not a runtime name",
			fmt.Sprintf("set runtime_type = %q", invocation.RuntimeName)))
	}
	findings = append(findings, examinePodAnnotations(subject, handler)...)
	if handler.Options != nil {
		findings = append(findings, warning(subject,
			"with an options table, containerd cannot start pods with hostUsers: false",
			"remove the table, and keep the policy in /etc/bulkhead/policy.toml"))
	}

	if len(findings) == 0 {
		return []Finding{passed(subject, handler.Type+", with bulkhead's annotations")}
	}
	return findings
}

// examinePodAnnotations checks that the handler's pod_annotations passes every io.bulkhead.* annotation to the shim,
// and is not a catch-all. It returns at most one finding.
func examinePodAnnotations(subject string, handler ctdconfig.Runtime) []Finding {
	passes := func(key string) bool {
		return slices.ContainsFunc(handler.PodAnnotations, func(pattern string) bool {
			matched, _ := path.Match(pattern, key)
			return matched
		})
	}
	required := []string{policy.AnnotationBackend, policy.AnnotationTraits, policy.AnnotationEgress}
	dropped := slices.DeleteFunc(required, passes)
	fix := "set " + ctdconfig.AnnotationsLine + " under " + handler.Table + ", and restart containerd"

	switch {
	case len(dropped) > 0:
		message := "containerd drops " + strings.Join(dropped, ", ") +
			", so a pod that asks for more isolation does not get it"
		return []Finding{problem(subject, message, fix)}
	case !passes("io.bulkhead.mistyped"):
		const message = "containerd drops a mistyped io.bulkhead annotation before bulkhead can refuse it"
		return []Finding{warning(subject, message, fix)}
	case passes("example"):
		const message = "containerd passes on every annotation, so a pod's author can meet any rule that matches one"
		return []Finding{warning(subject, message, fix)}
	}
	return nil
}
