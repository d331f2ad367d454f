package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/invocation"
)

// containerdConfig is the part of containerd's configuration that concerns runtimes.
type containerdConfig struct {
	Version         int
	Imports         []string
	DisabledPlugins []string `toml:"disabled_plugins"`
	Plugins         map[string]struct {
		Containerd struct{ Runtimes map[string]runtime }
	}
}

type runtime struct {
	Type           string   `toml:"runtime_type"`
	PodAnnotations []string `toml:"pod_annotations"`
	Options        *runtimeOptions

	table string
}

type runtimeOptions struct{ ConfigPath string }

func (o *runtimeOptions) configPath() string {
	if o == nil {
		return ""
	}
	return o.ConfigPath
}

// The plugin that has the runtimes in configuration version 2, and from version 3 on.
const (
	criPluginV2 = "io.containerd.grpc.v1.cri"
	criPluginV3 = "io.containerd.cri.v1.runtime"
)

// merged is a configuration with its imports.
type merged struct {
	version  int
	criOff   bool
	runtimes map[string]runtime
	read     []string
}

func (m *merged) load(file string) error {
	if slices.Contains(m.read, file) {
		return nil
	}
	m.read = append(m.read, file)
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	var config containerdConfig
	if err := toml.Unmarshal(data, &config); err != nil {
		if placed, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := placed.Position()
			return fmt.Errorf("%s, line %d: %w", file, line, err)
		}
		return fmt.Errorf("%s: %w", file, err)
	}
	m.version = cmp.Or(m.version, config.Version)
	m.criOff = m.criOff || slices.Contains(config.DisabledPlugins, "cri") || slices.Contains(config.DisabledPlugins, criPluginV2)
	for _, plugin := range []string{criPluginV2, criPluginV3} {
		for name, r := range config.Plugins[plugin].Containerd.Runtimes {
			earlier := m.runtimes[name]
			if r.PodAnnotations == nil {
				r.PodAnnotations = earlier.PodAnnotations
			}
			r.Type, r.Options, r.table = cmp.Or(r.Type, earlier.Type), cmp.Or(r.Options, earlier.Options), runtimeTable(plugin, name)
			m.runtimes[name] = r
		}
	}
	for _, pattern := range config.Imports {
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(filepath.Dir(file), pattern)
		}
		imports, _ := filepath.Glob(pattern)
		for _, imported := range imports {
			if err := m.load(imported); err != nil {
				return err
			}
		}
	}
	return nil
}

func runtimeTable(plugin, name string) string {
	return fmt.Sprintf("[plugins.%q.containerd.runtimes.%s]", plugin, name)
}

const annotationsLine = `pod_annotations = ["io.bulkhead.*"]`

// examineContainerd returns bulkhead's runtimes in the configuration, and what it makes of them.
func examineContainerd(file string) (ours []runtime, findings []Finding) {
	config := merged{runtimes: map[string]runtime{}}
	if err := config.load(file); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, []Finding{{"containerd", Problem, err.Error(), "correct the file, or name another with --containerd-config"}}
	}
	for _, name := range slices.Sorted(maps.Keys(config.runtimes)) {
		if r := config.runtimes[name]; strings.Contains(r.Type, "bulkhead") {
			ours, findings = append(ours, r), append(findings, r.examine(name)...)
		}
	}
	switch {
	case len(ours) > 0 && config.criOff:
		findings = append(findings, Finding{"containerd", Warning, "CRI is turned off, so Kubernetes cannot use any runtime", "remove it from disabled_plugins in " + file})
	case len(ours) == 0:
		plugin := criPluginV2
		if config.version >= 3 {
			plugin = criPluginV3
		}
		findings = append(findings, Finding{"containerd", Warning, "bulkhead is not among CRI's runtimes; ctr, nerdctl and Docker do not need that, but Kubernetes does",
			fmt.Sprintf("add this to %s, and restart containerd:\n%s\nruntime_type = %q\n%s", file, runtimeTable(plugin, "bulkhead"), invocation.RuntimeName, annotationsLine)})
	}
	return ours, findings
}

func (r runtime) examine(name string) (findings []Finding) {
	subject := "containerd runtime " + name
	passes := func(key string) bool {
		return slices.ContainsFunc(r.PodAnnotations, func(pattern string) bool {
			ok, _ := path.Match(pattern, key)
			return ok
		})
	}
	setList := "set " + annotationsLine + " under " + r.table + ", and restart containerd"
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
