package gvisor

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/bundle"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// writeSpec writes the spec that runsc gets, with the decision's extra mounts. Each of those directly follows the mount
// that it is part of, because in the gofer it would hide the deeper mounts that came before it.
func writeSpec(req *backends.CreateRequest, spec specs.Spec) error {
	extraAfter := func(index int) (mounts []specs.Mount) {
		for _, extra := range req.Decision.ExtraMounts {
			if extra.After == index {
				mounts = append(mounts, extra.Mount)
			}
		}
		// The sort keeps an outer mount from hiding an inner one.
		slices.SortStableFunc(mounts, func(a, b specs.Mount) int { return len(a.Destination) - len(b.Destination) })
		return mounts
	}

	mounts := extraAfter(policy.RootFS)
	for i, mount := range spec.Mounts {
		mounts = append(mounts, mount)
		mounts = append(mounts, extraAfter(i)...)
	}
	spec.Mounts = mounts
	return bundle.WriteSpec(req.Bundle, &spec)
}
