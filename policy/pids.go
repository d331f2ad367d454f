package policy

import (
	"math"

	"github.com/opencontainers/runtime-spec/specs-go"
)

const rlimitNproc = "RLIMIT_NPROC"

// pidsLimit returns the limit that resources sets, or zero if it sets none.
func pidsLimit(resources *specs.LinuxResources) int64 {
	pids := valueOr(resources, specs.LinuxResources{}).Pids
	return max(0, valueOr(valueOr(pids, specs.LinuxPids{}).Limit, 0))
}

// limitPidsInSandbox turns the pids limit into RLIMIT_NPROC, for a backend with [Capabilities.PidsRlimit].
func (a *admission) limitPidsInSandbox(spec *specs.Spec) {
	limit := pidsLimit(spec.Linux.Resources)
	if limit == 0 || !a.decision.Capabilities.PidsRlimit {
		return
	}

	asked := specs.POSIXRlimit{Type: rlimitNproc, Soft: math.MaxUint64, Hard: math.MaxUint64}
	var rlimits []specs.POSIXRlimit
	for _, rlimit := range spec.Process.Rlimits {
		if rlimit.Type == rlimitNproc {
			asked = rlimit
		} else {
			rlimits = append(rlimits, rlimit)
		}
	}
	most := uint64(limit) //nolint:gosec // It is positive.
	lowered := specs.POSIXRlimit{Type: rlimitNproc, Soft: min(asked.Soft, most), Hard: min(asked.Hard, most)}
	if lowered != asked {
		rlimits = append(rlimits, lowered)
		spec.Process.Rlimits = rlimits
		a.changed("lowered RLIMIT_NPROC to the pids limit of %d", limit)
	}
}

// checkPidsUpdate covers an update that differs from RLIMIT_NPROC, which cannot be changed from outside the sandbox.
func (a *admission) checkPidsUpdate(resources *specs.LinuxResources) {
	atCreate := pidsLimit(a.decision.Spec.Linux.Resources)
	asked := valueOr(valueOr(resources.Pids, specs.LinuxPids{}).Limit, 0)
	switch {
	case !a.decision.Capabilities.PidsRlimit || asked == 0 || asked == atCreate:
	case above(asked, atCreate):
		a.refuse("backend.none", "backend %s cannot raise the pids limit above the %d that the container started with; "+
			"create the container again with the higher limit", a.decision.Backend.Name, atCreate)
	case asked > 0:
		a.changed("left RLIMIT_NPROC as it is, so the sandbox ends at about %d processes in place of failing a fork", asked)
	}
}
