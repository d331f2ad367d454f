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

// hostNamespaceFixes has a fix for each type of namespace that must not be shared with the host.
// Ordinary containers do share its user, cgroup and time namespaces.
var hostNamespaceFixes = map[specs.LinuxNamespaceType]string{
	specs.NetworkNamespace: "drop --network host or hostNetwork",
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
		return "the host"
	case len(ns.Users) > 0:
		return "container " + ns.Users[0].ID
	}
	return ns.Path
}

// ofProcess reports whether the namespace belongs to a process, and is not merely kept alive in a file.
func (ns sharedNamespace) ofProcess() bool {
	return ns.Foreign || within(path.Clean(ns.Path), "/proc")
}

// resolveNamespaces fills a.shared.
func (a *admission) resolveNamespaces() {
	for _, kind := range namespaceTypes {
		ns, exists := a.existingNamespace(kind)
		if !exists || ns.Host && hostNamespaceFixes[kind] == "" || !ns.Host && a.isOwn(ns) {
			continue
		}
		a.shared = append(a.shared, ns)
		if ns.Host && kind == specs.NetworkNamespace {
			a.decision.HostNetwork = true
		}
	}
}

// existingNamespace returns the namespace of a type that the container would join or inherit. It reports false if the
// runtime would create a new one, or if the namespace cannot be opened, which it refuses.
func (a *admission) existingNamespace(kind specs.LinuxNamespaceType) (sharedNamespace, bool) {
	i := slices.IndexFunc(a.Spec.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
	if i < 0 {
		// A type that the spec omits is inherited from the runtime.
		return sharedNamespace{specs.LinuxNamespace{Type: kind}, Namespace{Host: true}}, true
	}
	asked := a.Spec.Linux.Namespaces[i]
	if asked.Path == "" {
		return sharedNamespace{}, false
	}
	found, err := a.host.Namespace(asked)
	if err != nil {
		a.refuse("path.unresolved", "the %s namespace %s cannot be opened (%v); start what owns it first",
			string(kind), asked.Path, err)
		return sharedNamespace{}, false
	}
	return sharedNamespace{asked, found}, true
}

// canInspectNamespaces reports whether the request came with a host that can say who is in a namespace.
func (a *admission) canInspectNamespaces() bool { return a.Host != nil && a.Host.Namespace != nil }

// isOwn reports whether a namespace that the spec joins is its pod's, or was made for it.
func (a *admission) isOwn(ns sharedNamespace) bool {
	if len(ns.Users) > 0 {
		return !slices.ContainsFunc(ns.Users, func(u NamespaceUser) bool {
			return a.PodID() == "" || u.Namespace != a.Namespace || u.PodID != a.PodID()
		})
	}
	if ns.ofProcess() {
		// Without a host to ask, a pod's container is assumed to join its own pod.
		return a.joinsPod() && !a.canInspectNamespaces()
	}
	// CNI and CRI keep an empty network or user namespace alive with a bind mount of nsfs. Joining any other type
	// gives access to whatever else is in it.
	return ns.Type == specs.NetworkNamespace || ns.Type == specs.UserNamespace
}

func (a *admission) checkHostNamespaces() {
	for _, ns := range a.shared {
		if !ns.Host {
			continue
		}
		fix := hostNamespaceFixes[ns.Type]
		if ns.Type == specs.NetworkNamespace && a.decision.Egress != EgressNone {
			fix += ", and publish ports instead"
		}
		a.refuse("namespace.host-"+string(ns.Type), "the container would share the host's %s namespace; %s",
			string(ns.Type), fix)
	}
}

// checkJoinedNamespaces refuses a namespace that has no bulkhead container in it. checkNamespaceUsers checks the others.
func (a *admission) checkJoinedNamespaces() {
	for _, ns := range a.shared {
		if !ns.Host && len(ns.Users) == 0 && (!ns.ofProcess() || a.canInspectNamespaces()) {
			a.refuse("namespace.join", "the %s namespace %s is not that of a bulkhead container; "+
				"give the container its own, or run both under one profile with runc first and no traits",
				string(ns.Type), ns.Path)
		}
	}
}

// checkNamespaceUsers requires every container in a joined namespace to have this one's fingerprint. It runs after the
// backend is chosen, because the fingerprint includes the backend.
func (a *admission) checkNamespaceUsers() {
	for _, ns := range a.shared {
		own := a.decision.Fingerprint()
		i := slices.IndexFunc(ns.Users, func(u NamespaceUser) bool { return u.Fingerprint != own })
		if i >= 0 && !ns.Host {
			a.refuse("namespace.join", "the %s namespace %s is that of container %s, which runs under other terms; "+
				"give both the same profile, backend and traits", string(ns.Type), ns.Path, ns.Users[i].ID)
		}
	}
}
