package gate

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// namespaces finds who is in a namespace. It compares inodes, because one
// namespace has many paths.
type namespaces struct {
	pod        *state.Record
	containers []*state.Record
	listed     bool
}

var procNames = map[specs.LinuxNamespaceType]string{specs.NetworkNamespace: "net", specs.MountNamespace: "mnt"}

func (n *namespaces) describe(ns specs.LinuxNamespace) (policy.Namespace, error) {
	target, err := os.Stat(ns.Path)
	if err != nil {
		return policy.Namespace{}, errors.Unwrap(err)
	}
	holds := func(pid int) bool {
		info, err := os.Stat(fmt.Sprintf("/proc/%d/ns/%s", pid, cmp.Or(procNames[ns.Type], string(ns.Type))))
		return err == nil && os.SameFile(target, info)
	}
	if holds(os.Getpid()) || holds(1) {
		return policy.Namespace{Host: true}, nil
	}
	if n.pod != nil && holds(n.pod.Pid) {
		return policy.Namespace{Users: []policy.NamespaceUser{userOf(n.pod)}}, nil
	}
	if !n.listed {
		if n.containers, err = state.List(); err != nil {
			return policy.Namespace{}, err
		}
		n.listed = true
	}
	var described policy.Namespace
	for _, r := range n.containers {
		if r.Exit == nil && r.Pid > 0 && holds(r.Pid) {
			described.Users = append(described.Users, userOf(r))
		}
	}
	return described, nil
}

func userOf(r *state.Record) policy.NamespaceUser {
	return policy.NamespaceUser{Namespace: r.Namespace, ID: r.ID, PodID: r.Pod, Fingerprint: r.Fingerprint}
}
