package policy

import (
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Hooks and loggers run on the host, as root.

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
		{stageCreateContainer, &h.CreateContainer},
		{stageStartContainer, &h.StartContainer},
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
		if why := a.untrustedReason(h.Path, a.profile.Hooks, a.isClientHook(h)); why != "" {
			a.refuse("hook.program", "the %s hook %s %s; remove it, %s",
				h.stage, h.Path, why, a.untrustedProgramFix(h.Path, "hooks.allow"))
		}
		if isNerdctlHook(h) && !slices.Contains(a.profile.Hooks, h.Path) {
			a.checkNerdctlHook(h)
		}
		a.checkHookEnvironment(h)
	}
}

// checkHookEnvironment refuses the variables that make the dynamic linker load a library (CVE-2025-23266).
func (a *admission) checkHookEnvironment(h stagedHook) {
	env := h.Env
	if h.stage == stageCreateContainer {
		// It runs with the rootfs as its working directory, and runc has passed it the container's environment.
		env = slices.Concat(env, a.process.Env)
	}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if value != "" && (name == "LD_PRELOAD" || name == "LD_AUDIT") {
			a.refuse("hook.environment", "%s would load a library into the %s hook %s, on the host; unset it",
				name, h.stage, h.Path)
			return
		}
	}
}

// isClientHook recognises the hooks of nerdctl, Docker and NVIDIA's toolkit by their programs and arguments.
func (a *admission) isClientHook(h stagedHook) bool {
	if h.stage == stageStartContainer {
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
	name := path.Base(h.Path)
	args := h.Args[min(1, len(h.Args)):]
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

// programDirs are protected from mounts, so no workload has put a file there.
var programDirs = []string{"/usr", "/bin", "/sbin", "/snap", "/nix/store"}

// isInstalled reports whether p is, as written, in a directory of programs that no workload can change.
func (a *admission) isInstalled(p string) bool {
	if p != path.Clean(p) {
		return false
	}
	if withinAny(p, programDirs) && !withinAny(p, sourceCodeDirs) {
		return true
	}
	return slices.ContainsFunc(a.host.SearchPath, func(dir string) bool {
		return dir == path.Dir(p) || a.host.Locate(dir).Path == path.Dir(p)
	})
}

// untrustedReason says why a program of the host may not run, or returns "" if it may. A client's name is not enough,
// because a workload can leave a file with any name in one of its volumes.
func (a *admission) untrustedReason(name string, allowed []string, clientsOwn bool) string {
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
	return "is neither in a system directory nor on containerd's PATH"
}
