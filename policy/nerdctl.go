package policy

import (
	"encoding/json"
	"path"
	"regexp"
	"slices"
	"strings"
)

// nerdctl's hook and logger run on the host as root, and act on what their arguments and the
// container's annotations say. Being nerdctl is therefore not enough for them to run.

const (
	nerdctlDataRoot  = "/var/lib/nerdctl"
	nerdctlStateDir  = "nerdctl/state-dir"
	nerdctlLoggerKey = "_NERDCTL_INTERNAL_LOGGING"
)

func isNerdctlHook(h stagedHook) bool {
	n := len(h.Args)
	if path.Base(h.Path) != "nerdctl" || n < 4 || h.Args[n-3] != "internal" || h.Args[n-2] != "oci-hook" {
		return false
	}
	// nerdctl passes on its own global flags, always as --name=value.
	return !slices.ContainsFunc(h.Args[1:n-3], func(arg string) bool { return !strings.HasPrefix(arg, "--") || !strings.Contains(arg, "=") })
}

// nerdctlSetting returns the value that a hook gets by a flag, or else by an environment variable.
func nerdctlSetting(h stagedHook, flag, variable string) (value string) {
	for _, entry := range h.Env {
		if name, text, _ := strings.Cut(entry, "="); variable != "" && name == variable {
			value = text
		}
	}
	for _, arg := range h.Args[1:] {
		if name, text, _ := strings.Cut(arg, "="); name == flag {
			value = text
		}
	}
	return value
}

// storeName matches the hash of containerd's address, by which nerdctl names a store in its data root.
var storeName = regexp.MustCompile(`^[0-9a-f]{8}$`)

// isNerdctlStore reports whether the resolved path dir is a store in the data root that nerdctl runs with:
// the default one, that of the host's configuration, or the one that it has passed on to its hook.
func (a *admission) isNerdctlStore(dir string) bool {
	if !storeName.MatchString(path.Base(dir)) {
		return false
	}
	isParent := func(root string) bool { return path.IsAbs(root) && a.host.Locate(root).Path == path.Dir(dir) }
	if isParent(nerdctlDataRoot) || isParent(a.host.NerdctlDataRoot()) {
		return true
	}
	hooks := a.hooks()
	i := slices.IndexFunc(hooks, isNerdctlHook)
	return i >= 0 && isParent(nerdctlSetting(hooks[i], "--data-root", ""))
}

// inNerdctlStore reports whether dir is in this container's store, or in the default data root.
func (a *admission) inNerdctlStore(dir string) bool {
	l := a.host.Locate(dir)
	if !path.IsAbs(dir) || a.clientStateBreach(l) != "" {
		return false
	}
	store := a.identifyClient().nerdctlStore // an exec has no client yet
	return store != "" && within(l.Path, store) || within(l.Path, a.host.Locate(nerdctlDataRoot).Path)
}

func (a *admission) checkNerdctlAnnotations() {
	annotations := a.Spec.Annotations
	if dir := annotations[nerdctlStateDir]; dir != "" && !a.inNerdctlStore(dir) {
		a.checkWrite("hook.program", "nerdctl's state directory", dir)
	}
	if file := annotations["nerdctl/pid-file"]; file != "" {
		a.checkWrite("hook.program", "nerdctl's PID file", file)
	}
	if ns, ok := annotations["nerdctl/network-namespace"]; ok {
		a.refuse("hook.program", "nerdctl's hook would rewire the network namespace %s; remove the annotation nerdctl/network-namespace", ns)
	}
	// The hook joins this to paths that it writes and removes.
	if ns := annotations["nerdctl/namespace"]; strings.Contains(ns, "/") || ns == ".." {
		a.refuse("hook.program", "nerdctl's hook would take the namespace %s for a path; leave the annotation nerdctl/namespace to nerdctl", ns)
	}
}

func (a *admission) checkNerdctlHook(h stagedHook) {
	if root := nerdctlSetting(h, "--data-root", ""); root != "" {
		store := a.client.nerdctlStore
		isOwn := store != "" && a.host.Locate(root).Path == path.Dir(store) && a.inNerdctlStore(store)
		if !isOwn && !a.inNerdctlStore(root) {
			a.checkWrite("hook.program", "nerdctl's data root", root)
		}
	}
	if file := nerdctlSetting(h, "--log-file", "NERDCTL_LOG_FILE"); file != "" {
		a.checkWrite("hook.program", "nerdctl's log file", file)
	}
	if dir := nerdctlSetting(h, "--cni-netconfpath", "NETCONFPATH"); dir != "" && !withinAny(path.Clean(dir), cniConfigDirs) {
		a.checkWrite("hook.program", "nerdctl's directory of CNI networks", dir)
	}
	if file := nerdctlSetting(h, "", "NERDCTL_TOML"); file != "" && !within(path.Clean(file), "/etc") {
		a.refuse("hook.environment", "nerdctl's hook would take its settings from %s, which a workload could have written; "+
			"move that file under /etc, or list %s in hooks.allow of profile %s", file, h.Path, a.profile.name)
	}
	dir := nerdctlSetting(h, "--cni-path", "CNI_PATH")
	if plugin := path.Join(dir, "bridge"); dir != "" && !withinAny(plugin, cniPluginDirs) && !a.isInstalled(plugin) {
		a.refuse("hook.program", "nerdctl's hook would run the CNI plugins in %s, where a workload could have put them; "+
			"move them to /opt/cni/bin, or list %s in hooks.allow of profile %s", dir, h.Path, a.profile.name)
	}
}

// nerdctlHookEnv returns what is left of the environment of whoever ran nerdctl. The hook runs iptables
// as root, and variables such as PATH and XTABLES_LIBDIR would choose the code for that.
func (a *admission) nerdctlHookEnv(asked []string) (env []string) {
	var dirs []string
	for _, variable := range asked {
		name, value, _ := strings.Cut(variable, "=")
		switch {
		case name == "PATH":
			dirs = slices.DeleteFunc(strings.Split(value, ":"), func(dir string) bool { return !a.isInstalled(dir + "/iptables") })
		case name == "CNI_PATH" || name == "NETCONFPATH" || matchAny([]string{"NERDCTL_*", "CONTAINERD_*"}, name):
			env = append(env, variable)
		}
	}
	return append(env, "PATH="+strings.Join(append(dirs, systemPath), ":"))
}

// These are protected, and are where distributions keep CNI's files.
var (
	cniConfigDirs = []string{"/etc/cni", "/var/lib/rancher/k3s/agent/etc/cni", "/var/snap"}
	cniPluginDirs = []string{"/opt/cni", "/var/lib/rancher/k3s/data", "/var/snap"}
)

func (a *admission) checkNerdctlLogger(program, store string) {
	// The logger reads from the store where it is to write.
	if !a.inNerdctlStore(store) && !slices.Contains(a.profile.loggers, program) {
		a.refuse("log.uri", "nerdctl's logger would take its settings from %s, which is not nerdctl's state; "+
			"set data_root in /etc/nerdctl/nerdctl.toml, or list %s in loggers.allow of profile %s", store, program, a.profile.name)
	}
	text := a.Spec.Annotations["nerdctl/log-config"]
	if text == "" {
		return
	}
	var config struct {
		Opts map[string]string `json:"opts"`
	}
	if err := json.Unmarshal([]byte(text), &config); err != nil {
		a.refuse("log.uri", "the annotation nerdctl/log-config cannot be read (%s); leave it to nerdctl", err.Error())
	} else if file := config.Opts["log-path"]; file != "" {
		a.checkWrite("log.uri", "the log file", file)
	}
}
