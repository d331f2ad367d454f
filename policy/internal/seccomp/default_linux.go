package seccomp

import (
	"runtime"
	"slices"

	moby "github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// defaultRules returns the rules of Docker's default profile for a container with the given bounding set.
// It stands in for moby.GetDefaultProfile, which calls uname. Every kernel that bulkhead runs on meets the
// profile's minimum versions.
func defaultRules(capabilities []string) []specs.LinuxSyscall {
	held := func(name string) bool { return slices.Contains(capabilities, name) }
	lacked := func(name string) bool { return !held(name) }
	var rules []specs.LinuxSyscall
	for _, rule := range moby.DefaultProfile().Syscalls {
		if only := rule.Includes; only != nil {
			otherArch := len(only.Arches) > 0 && !slices.Contains(only.Arches, runtime.GOARCH)
			if otherArch || slices.ContainsFunc(only.Caps, lacked) {
				continue
			}
		}
		if unless := rule.Excludes; unless != nil {
			if slices.Contains(unless.Arches, runtime.GOARCH) || slices.ContainsFunc(unless.Caps, held) {
				continue
			}
		}
		rules = append(rules, rule.LinuxSyscall)
	}
	return rules
}
