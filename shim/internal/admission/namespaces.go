package admission

import (
	"cmp"
	"fmt"
	"os"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// namespaces opens each namespace that a spec joins, and finds who is in it.
type namespaces struct {
	pod        *state.Record
	opened     map[specs.LinuxNamespaceType]*mounts.Namespace
	containers []*state.Record
	listed     bool
}

var procNames = map[specs.LinuxNamespaceType]string{specs.NetworkNamespace: "net", specs.MountNamespace: "mnt"}

func procName(kind specs.LinuxNamespaceType) string { return cmp.Or(procNames[kind], string(kind)) }

func (n *namespaces) describe(asked specs.LinuxNamespace) (described policy.Namespace, err error) {
	ns, err := mounts.OpenNamespace(asked.Path)
	if err != nil {
		return described, err
	}
	if n.opened == nil {
		n.opened = map[specs.LinuxNamespaceType]*mounts.Namespace{}
	}
	n.opened[asked.Type] = ns
	kind := procName(asked.Type)
	if hostProcessIn(ns, kind) != 0 {
		return policy.Namespace{Host: true}, nil
	}
	if n.isPods(ns, kind) {
		return policy.Namespace{Users: []policy.NamespaceUser{userOf(n.pod)}}, nil
	}
	if !n.listed {
		// A container whose record is damaged is left out. Its namespaces then count as a stranger's, and no others are affected.
		n.containers, _ = state.NewStore(backends.DefaultDirs()).List()
		n.listed = true
	}
	for _, r := range n.containers {
		if r.Exit == nil && r.Pid > 0 && ns.Holds(r.Pid, kind) {
			described.Users = append(described.Users, userOf(r))
		}
	}
	if len(described.Users) == 0 {
		described.Foreign, err = ns.InUse(kind)
	}
	return described, err
}

// hostProcessIn returns the PID of the shim or of the host's init, if one of them is in ns, and otherwise 0.
func hostProcessIn(ns *mounts.Namespace, kind string) int {
	for _, pid := range []int{os.Getpid(), 1} {
		if ns.Holds(pid, kind) {
			return pid
		}
	}
	return 0
}

func (n *namespaces) isPods(ns *mounts.Namespace, kind string) bool {
	return n.pod != nil && ns.Holds(n.pod.Pid, kind)
}

func (n *namespaces) close() {
	for _, ns := range n.opened {
		_ = ns.Close()
	}
	*n = namespaces{}
}

func userOf(r *state.Record) policy.NamespaceUser {
	return policy.NamespaceUser{Namespace: r.Namespace, ID: r.ID, PodID: r.Pod, Fingerprint: r.Fingerprint}
}

// pinNamespaces gives the backend paths that can lead only to the namespaces that were judged.
func (t *Result) pinNamespaces(containerDir string) error {
	linux := t.Spec.Linux
	linux.Namespaces = slices.Clone(linux.Namespaces)
	for i, asked := range linux.Namespaces {
		if t.namespaces.opened[asked.Type] == nil {
			continue
		}
		pin, err := t.pinNamespace(containerDir, asked.Type)
		if err != nil {
			return fmt.Errorf("pin the %s namespace %s: %w", asked.Type, asked.Path, err)
		}
		linux.Namespaces[i].Path = pin
	}
	return nil
}

func (t *Result) pinNamespace(containerDir string, nsType specs.LinuxNamespaceType) (string, error) {
	ns, kind := t.namespaces.opened[nsType], procName(nsType)
	if pid := hostProcessIn(ns, kind); pid != 0 {
		// These processes outlive the request, and the host's mount namespace cannot be bound inside itself.
		return mounts.NamespaceLink(pid, kind), nil
	}
	inPod := t.namespaces.isPods(ns, kind)
	if inPod && t.Backend.Isolation != policy.IsolationContainer {
		// A sandbox joins nothing on the host for this, and runsc knows its pod's namespaces by these very names.
		return mounts.NamespaceLink(t.namespaces.pod.Pid, kind), nil
	}
	if nsType == specs.NetworkNamespace && !inPod {
		return mounts.PinNetwork(containerDir, ns)
	}
	pins, err := t.pinsIn(containerDir)
	if err != nil {
		return "", err
	}
	return pins.Add(ns.Source, false)
}
