package gvisor

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/bundle"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// writeSpec writes the spec that runsc gets, with the decision's extra mounts.
func writeSpec(req *backends.CreateRequest, spec specs.Spec) error {
	spec.Mounts = orderMounts(spec.Mounts, req.Decision.ExtraMounts)
	return bundle.WriteSpec(req.Bundle, &spec)
}

// orderMounts puts each extra mount directly after the mount that it is part of, because in the gofer it would hide the
// deeper mounts that came before it.
func orderMounts(inSpec []specs.Mount, extras []policy.ExtraMount) []specs.Mount {
	extraAfter := func(index int) (mounts []specs.Mount) {
		for _, extra := range extras {
			if extra.After == index {
				mounts = append(mounts, extra.Mount)
			}
		}
		// The sort keeps an outer mount from hiding an inner one.
		slices.SortStableFunc(mounts, func(a, b specs.Mount) int { return len(a.Destination) - len(b.Destination) })
		return mounts
	}

	mounts := extraAfter(policy.RootFS)
	for i, mount := range inSpec {
		// runsc mounts those with one destination in no fixed order, so a default /dev/shm could cover the pod's.
		replaces := func(later specs.Mount) bool { return later.Destination == mount.Destination }
		if mount.Type == "tmpfs" && slices.ContainsFunc(inSpec[i+1:], replaces) {
			continue
		}
		mounts = append(mounts, mount)
		mounts = append(mounts, extraAfter(i)...)
	}
	return mounts
}

// inheritNosuid makes each bind mount nosuid if its source is. On Linux a bind mount inherits that flag, but gVisor's
// kernel knows only the options in the spec.
func inheritNosuid(spec *specs.Spec) error {
	spec.Mounts = slices.Clone(spec.Mounts)
	for i, mount := range spec.Mounts {
		if !policy.IsBind(mount) {
			continue
		}
		var source unix.Statfs_t
		if err := unix.Statfs(mount.Source, &source); err != nil {
			return fmt.Errorf("read the flags of the mount at %s: %w", mount.Destination, err)
		}
		if source.Flags&unix.ST_NOSUID != 0 {
			spec.Mounts[i].Options = append(slices.Clone(mount.Options), "nosuid")
		}
	}
	return nil
}
