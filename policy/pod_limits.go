package policy

import (
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// flagPodWideLimits records the limits that a pod's container asks for, but that hold only for the pod as a whole.
func (a *admission) flagPodWideLimits(resources *specs.LinuxResources) {
	if !a.decision.Capabilities.PodWideLimits || a.PodID() == "" || a.isPause() || resources == nil {
		return
	}
	var unenforced []string
	if valueOr(valueOr(resources.Memory, specs.LinuxMemory{}).Limit, 0) > 0 {
		unenforced = append(unenforced, "memory")
	}
	if valueOr(valueOr(resources.CPU, specs.LinuxCPU{}).Quota, 0) > 0 {
		unenforced = append(unenforced, "CPU time")
	}
	if len(unenforced) > 0 {
		a.changed("did not enforce this container's own limit on %s, since %s limits only the pod as a whole",
			strings.Join(unenforced, " and "), a.decision.Backend.Name)
	}
}
