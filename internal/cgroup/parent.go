package cgroup

import (
	"path/filepath"
	"strings"

	"github.com/opencontainers/cgroups"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// Limited says which resources a cgroup has a limit on.
type Limited struct{ Memory, CPU bool }

// ParentLimited describes the parent of a container's cgroup, whether or not the container's own exists. It leaves out the
// limits of further ancestors.
//
// Under the kubelet, the parent is the pod's cgroup. That has a limit only if no container of the pod is without one.
func ParentLimited(inst *backends.Instance) (Limited, error) {
	manager, err := Manager(inst, &cgroups.Resources{})
	if err != nil {
		return Limited{}, err
	}
	hasLimit := func(controller, v1File, v2File string) bool {
		file := v1File
		if Unified() {
			file = v2File
		}
		// In cpu.max, the period follows the quota.
		limit, _, _ := strings.Cut(readFile(filepath.Dir(manager.Path(controller)), file), " ")
		return parseLimit(limit) != unlimited
	}
	return Limited{
		Memory: hasLimit("memory", "memory.limit_in_bytes", "memory.max"),
		CPU:    hasLimit("cpu", "cpu.cfs_quota_us", "cpu.max"),
	}, nil
}
