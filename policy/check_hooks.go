package policy

import (
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Hooks and loggers run on the node, as root.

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
	for _, h := range a.hooks() {
		if why := a.distrust(h.Path, a.profile.hooks, a.isClientHook(h)); why != "" {
			a.refuse("hook.program", "the %s hook %s %s; remove it, or list it in hooks.allow of profile %s", h.stage, h.Path, why, a.profile.name)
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
	name := path.Base(h.Path)
	switch n := len(h.Args); {
	case name == "nerdctl":
		// nerdctl passes on its own global flags, always as --name=value.
		return n >= 4 && h.Args[n-3] == "internal" && h.Args[n-2] == "oci-hook" &&
			!slices.ContainsFunc(h.Args[1:n-3], func(arg string) bool { return !strings.HasPrefix(arg, "--") || !strings.Contains(arg, "=") })
	case a.fromDocker() && n > 0 && h.Args[0] == "libnetwork-setkey":
		program, err := a.host.Program(h.Path)
		return err == nil && (strings.HasPrefix(path.Base(program.Path), "dockerd") || isProcExe(program.Path))
	}
	return a.profile.gpu && slices.Contains(gpuHooks, name)
}

func isProcExe(p string) bool {
	ok, _ := path.Match("/proc/[0-9]*/exe", p)
	return ok
}

// programFolders are protected from mounts, so no workload has put a file there.
var programFolders = []string{"/usr", "/bin", "/sbin", "/snap", "/nix/store"}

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
	case listed || isProcExe(name) || withinAny(program.Path, programFolders) && !withinAny(program.Path, sourceFolders):
		return ""
	case slices.ContainsFunc(a.host.SearchPath, func(dir string) bool { return a.host.Locate(dir).Path == path.Dir(program.Path) }):
		return ""
	}
	return "is neither in a system folder nor on containerd's PATH"
}

func (a *admission) checkLogs() {
	for _, log := range slices.Compact(slices.Clone(a.Logs)) {
		if log == "" || path.IsAbs(log) {
			continue // the caller opens a plain path only if it is a FIFO
		}
		switch uri, err := url.Parse(log); {
		case err == nil && (uri.Scheme == "binary" || uri.Scheme == "binary-v2"):
			query := uri.Query()
			nerdctl := path.Base(uri.Path) == "nerdctl" && len(query) == 1 && query.Has("_NERDCTL_INTERNAL_LOGGING")
			if why := a.distrust(uri.Path, a.profile.loggers, nerdctl); why != "" {
				a.refuse("log.uri", "the logger %s %s; use another log driver, or list it in loggers.allow of profile %s", uri.Path, why, a.profile.name)
			}
		case err == nil && uri.Scheme == "file" && path.IsAbs(uri.Path):
			file := a.host.Locate(uri.Path)
			if breach := a.protectedPaths().breach(file, nil); breach != "" {
				a.refuse("log.uri", "the log file %s%s; write it elsewhere", describePath(uri.Path, file.Path), breach)
			}
		case err != nil || uri.Scheme != "fifo":
			a.refuse("log.uri", "the log URI %s is not one that bulkhead knows; use a FIFO, file:///PATH or binary:///PATH", log)
		}
	}
}
