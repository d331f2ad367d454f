package admission

import (
	"fmt"
	"os"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// namespaces opens each existing namespace that a spec asks to join, and finds out who is in it.
type namespaces struct {
	store state.Store
	// pause is the record of the pod's pause container, or nil.
	pause  *state.Record
	opened map[specs.LinuxNamespaceType]*mounts.Namespace
	// containers caches the store's list once listed is true.
	containers []*state.Record
	listed     bool
}

// procName returns the name of a namespace type in /proc/PID/ns.
func procName(nsType specs.LinuxNamespaceType) string {
	switch nsType {
	case specs.NetworkNamespace:
		return "net"
	case specs.MountNamespace:
		return "mnt"
	default:
		return string(nsType)
	}
}

// describe opens a namespace, keeps it open for pinning, and tells the policy whose it is.
func (n *namespaces) describe(requested specs.LinuxNamespace) (policy.Namespace, error) {
	ns, err := mounts.OpenNamespace(requested.Path)
	if err != nil {
		return policy.Namespace{}, err
	}
	if n.opened == nil {
		n.opened = map[specs.LinuxNamespaceType]*mounts.Namespace{}
	}
	n.opened[requested.Type] = ns

	name := procName(requested.Type)
	if hostProcessIn(ns, name) != 0 {
		return policy.Namespace{Host: true}, nil
	}
	if n.belongsToPod(ns, name) {
		return policy.Namespace{Users: []policy.NamespaceUser{namespaceUser(n.pause)}}, nil
	}

	// The namespace that CRI has made for a new pod is empty, so no record has to be read for it.
	inUse, err := ns.InUse(name)
	if !inUse {
		return policy.Namespace{}, nil
	}

	var described policy.Namespace
	for _, record := range n.allContainers() {
		if record.Exit == nil && record.Pid > 0 && ns.Holds(record.Pid, name) {
			described.Users = append(described.Users, namespaceUser(record))
		}
	}
	if len(described.Users) > 0 {
		return described, nil
	}
	return policy.Namespace{Foreign: true}, err
}

// allContainers leaves out a container whose record is damaged. Its namespaces then count as foreign, and no other
// container is affected.
func (n *namespaces) allContainers() []*state.Record {
	if !n.listed {
		n.containers, _ = n.store.List()
		n.listed = true
	}
	return n.containers
}

// hostProcessIn returns the PID of the shim or of the host's init if one of them is in ns. Otherwise it returns 0.
func hostProcessIn(ns *mounts.Namespace, name string) int {
	for _, pid := range []int{os.Getpid(), 1} {
		if ns.Holds(pid, name) {
			return pid
		}
	}
	return 0
}

func (n *namespaces) belongsToPod(ns *mounts.Namespace, name string) bool {
	return n.pause != nil && ns.Holds(n.pause.Pid, name)
}

func (n *namespaces) close() {
	for _, ns := range n.opened {
		_ = ns.Close()
	}
	*n = namespaces{}
}

func namespaceUser(r *state.Record) policy.NamespaceUser {
	return policy.NamespaceUser{Namespace: r.Namespace, ID: r.ID, PodID: r.Pod, Fingerprint: r.Fingerprint}
}

// pinNamespaces gives the backend paths that can lead only to the namespaces that were checked.
func (r *Result) pinNamespaces(containerDir string) error {
	linux := r.Spec.Linux
	// The decision shares this slice with the request.
	linux.Namespaces = slices.Clone(linux.Namespaces)
	for i, requested := range linux.Namespaces {
		if r.namespaces.opened[requested.Type] == nil {
			continue
		}
		pin, err := r.pinNamespace(containerDir, requested.Type)
		if err != nil {
			return fmt.Errorf("pin the %s namespace %s: %w", requested.Type, requested.Path, err)
		}
		linux.Namespaces[i].Path = pin
	}
	return nil
}

func (r *Result) pinNamespace(containerDir string, nsType specs.LinuxNamespaceType) (string, error) {
	ns := r.namespaces.opened[nsType]
	name := procName(nsType)

	// The shim and the host's init outlive the request, so their links in /proc are as good as a pin. The kernel would
	// also refuse to bind the host's mount namespace inside itself.
	if pid := hostProcessIn(ns, name); pid != 0 {
		return mounts.NamespaceLink(pid, name), nil
	}

	// A container inside its pod's gVisor sandbox or VM joins no namespace of the host, and runsc recognises the pod's
	// namespaces by exactly these paths.
	inPod := r.namespaces.belongsToPod(ns, name)
	if inPod && !r.OnHostKernel() {
		return mounts.NamespaceLink(r.namespaces.pause.Pid, name), nil
	}

	if nsType == specs.NetworkNamespace && !inPod {
		return mounts.PinNetwork(containerDir, ns)
	}
	pins, err := r.ensurePins(containerDir)
	if err != nil {
		return "", err
	}
	return pins.Add(ns.Source, false)
}
