package policy

import (
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

var namespaceTypes = []specs.LinuxNamespaceType{
	specs.NetworkNamespace, specs.PIDNamespace, specs.IPCNamespace, specs.UTSNamespace, specs.MountNamespace,
	specs.UserNamespace, specs.CgroupNamespace, specs.TimeNamespace,
}

// hostNamespaceFixes has the types that are a fault to share with the node.
// Ordinary containers have its user, cgroup and time namespaces.
var hostNamespaceFixes = map[specs.LinuxNamespaceType]string{
	specs.NetworkNamespace: "drop --network host or hostNetwork, and publish ports instead",
	specs.PIDNamespace:     "drop --pid host or hostPID",
	specs.IPCNamespace:     "drop --ipc host or hostIPC",
	specs.UTSNamespace:     "drop --uts host or hostNetwork",
	specs.MountNamespace:   "add a mount namespace to the spec",
}

// sharedNamespace is one that the container would share with something outside its pod.
type sharedNamespace struct {
	specs.LinuxNamespace
	Namespace
}

func (ns sharedNamespace) owner() string {
	switch {
	case ns.Host:
		return "the node"
	case len(ns.Users) > 0:
		return "container " + ns.Users[0].ID
	}
	return ns.Path
}

// ofProcess reports whether the namespace belongs to a process, and is not merely kept alive in a file.
func (ns sharedNamespace) ofProcess() bool {
	return ns.Foreign || within(path.Clean(ns.Path), "/proc")
}

func (a *admission) resolveNamespaces() {
	for _, kind := range namespaceTypes {
		ns := sharedNamespace{LinuxNamespace: specs.LinuxNamespace{Type: kind}, Namespace: Namespace{Host: true}}
		if i := slices.IndexFunc(a.Spec.Linux.Namespaces, func(n specs.LinuxNamespace) bool { return n.Type == kind }); i >= 0 {
			if ns.Path = a.Spec.Linux.Namespaces[i].Path; ns.Path == "" {
				continue
			}
			var err error
			if ns.Namespace, err = a.host.Namespace(ns.LinuxNamespace); err != nil {
				a.refuse("path.unresolved", "the %s namespace %s cannot be opened (%v); start what owns it first", string(kind), ns.Path, err)
				continue
			}
		}
		if ns.Host && hostNamespaceFixes[kind] == "" || !ns.Host && a.isOwn(ns) {
			continue
		}
		a.shared = append(a.shared, ns)
		a.decision.HostNetwork = a.decision.HostNetwork || ns.Host && kind == specs.NetworkNamespace
	}
}

// isOwn reports whether a namespace that the spec joins is its pod's, or was made for it.
func (a *admission) isOwn(ns sharedNamespace) bool {
	if len(ns.Users) > 0 {
		return !slices.ContainsFunc(ns.Users, func(u NamespaceUser) bool {
			return a.PodID() == "" || u.Namespace != a.Namespace || u.PodID != a.PodID()
		})
	}
	if ns.ofProcess() {
		// Without a node to ask, a pod's container is taken at its word.
		return a.joinsPod() && (a.Host == nil || a.Host.Namespace == nil)
	}
	// CNI and CRI keep an empty namespace alive in a file. Any other type
	// gives access to whatever else is in it.
	return ns.Type == specs.NetworkNamespace || ns.Type == specs.UserNamespace
}

func (a *admission) checkHostNamespaces() {
	for _, ns := range a.shared {
		if ns.Host {
			a.refuse("namespace.host-"+string(ns.Type), "the container would share the node's %s namespace; %s", string(ns.Type), hostNamespaceFixes[ns.Type])
		}
	}
}

// checkJoinedNamespaces refuses what no bulkhead container is in. The rest
// waits for checkNamespaceUsers, since it depends on the backend.
func (a *admission) checkJoinedNamespaces() {
	for _, ns := range a.shared {
		if !ns.Host && len(ns.Users) == 0 && (!ns.ofProcess() || a.Host != nil && a.Host.Namespace != nil) {
			a.refuse("namespace.join", "the %s namespace %s is not that of a bulkhead container; run both under bulkhead with one profile", string(ns.Type), ns.Path)
		}
	}
}

func (a *admission) checkNamespaceUsers() {
	for _, ns := range a.shared {
		own := a.decision.Fingerprint()
		if i := slices.IndexFunc(ns.Users, func(u NamespaceUser) bool { return u.Fingerprint != own }); i >= 0 && !ns.Host {
			a.refuse("namespace.join", "the %s namespace %s is that of container %s, which runs under other terms; give both the same profile, backend and traits",
				string(ns.Type), ns.Path, ns.Users[i].ID)
		}
	}
}
