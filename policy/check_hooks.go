package policy

import (
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Hooks and loggers run on the node, as root.

// The stages whose hooks run in the container's namespaces.
const (
	stageCreateContainer = "createContainer"
	stageStartContainer  = "startContainer"
)

type stagedHook struct {
	specs.Hook
	stage string
}

type hookStage struct {
	name  string
	hooks *[]specs.Hook
}

func hookStages(h *specs.Hooks) []hookStage {
	return []hookStage{
		{"prestart", &h.Prestart}, //nolint:staticcheck // Docker still uses it.
		{"createRuntime", &h.CreateRuntime},
		{"createContainer", &h.CreateContainer},
		{"startContainer", &h.StartContainer},
		{"poststart", &h.Poststart},
		{"poststop", &h.Poststop},
	}
}

func (a *admission) hooks() (all []stagedHook) {
	if a.Spec.Hooks == nil {
		return nil
	}
	for _, stage := range hookStages(a.Spec.Hooks) {
		for _, h := range *stage.hooks {
			all = append(all, stagedHook{h, stage.name})
		}
	}
	return all
}

func (a *admission) checkHooks() {
	if slices.ContainsFunc(a.hooks(), isNerdctlHook) {
		a.checkNerdctlAnnotations()
	}
	for _, h := range a.hooks() {
		if why := a.distrust(h.Path, a.profile.Hooks, a.isClientHook(h)); why != "" {
			a.refuse("hook.program", "the %s hook %s %s; remove it, or list it in hooks.allow of profile %s", h.stage, h.Path, why, a.profile.Name)
		}
		if isNerdctlHook(h) && !slices.Contains(a.profile.Hooks, h.Path) {
			a.checkNerdctlHook(h)
		}
		env := h.Env
		if h.stage == "createContainer" {
			// It runs in the image's folder, and runc has passed it the container's environment.
			env = slices.Concat(env, a.process.Env)
		}
		for _, variable := range env {
			if name, value, _ := strings.Cut(variable, "="); value != "" && (name == "LD_PRELOAD" || name == "LD_AUDIT") {
				a.refuse("hook.environment", "%s would load a library into the %s hook %s, on the node; unset it", name, h.stage, h.Path)
				break
			}
		}
	}
}

// isClientHook knows the clients' hooks by their shape.
func (a *admission) isClientHook(h stagedHook) bool {
	if h.stage == "startContainer" {
		return false
	}
	switch {
	case isNerdctlHook(h):
		return true
	case a.FromDocker() && len(h.Args) > 0 && h.Args[0] == "libnetwork-setkey":
		program, err := a.host.Program(h.Path)
		return err == nil && (strings.HasPrefix(path.Base(program.Path), "dockerd") || isProcExe(program.Path))
	}
	return a.profile.GPU && a.isGPUHook(h)
}

// isGPUHook admits NVIDIA's programs only as hooks: their other commands write any file, and
// some flags name a program to run or another container to act on.
func (a *admission) isGPUHook(h stagedHook) bool {
	name, args := path.Base(h.Path), h.Args[min(1, len(h.Args)):]
	if !slices.Contains(gpuHooks, name) || name == "nvidia-ctk" && len(args) > 0 && args[0] != "hook" {
		return false
	}
	for i, arg := range args {
		flag, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !joined && i+1 < len(args) {
			value = args[i+1]
		}
		if flag == "config" || flag == "container-spec" || flag == "ldconfig-path" && !a.isInstalled(value) {
			return false
		}
	}
	return true
}

func isProcExe(p string) bool {
	ok, _ := path.Match("/proc/[0-9]*/exe", p)
	return ok
}

// programFolders are protected from mounts, so no workload has put a file there.
var programFolders = []string{"/usr", "/bin", "/sbin", "/snap", "/nix/store"}

// isInstalled reports whether p is, as written, in a directory of programs that no workload can change.
func (a *admission) isInstalled(p string) bool {
	if p != path.Clean(p) {
		return false
	}
	return withinAny(p, programFolders) && !withinAny(p, sourceFolders) ||
		slices.ContainsFunc(a.host.SearchPath, func(dir string) bool { return dir == path.Dir(p) || a.host.Locate(dir).Path == path.Dir(p) })
}

// distrust says why a program of the node may not run. The name of a client is
// not enough: a workload can leave a file with any name in one of its volumes.
func (a *admission) distrust(name string, allowed []string, clientsOwn bool) string {
	if !path.IsAbs(name) {
		return "is not an absolute path"
	}
	listed := slices.Contains(allowed, name)
	if !listed && !clientsOwn {
		return "is not a client's own"
	}
	program, err := a.host.Program(name)
	switch {
	case err != nil:
		return "cannot be opened (" + err.Error() + ")"
	case !program.RootOnly:
		return "can be changed by others than root"
	case listed || isProcExe(name):
		return ""
	case a.isInstalled(name) && a.isInstalled(program.Path):
		// The runtime resolves the name again, so a symlink on the way must be out of reach too.
		return ""
	}
	return "is neither in a system folder nor on containerd's PATH"
}
