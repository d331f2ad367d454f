//go:build !linux

package seccomp

import "github.com/opencontainers/runtime-spec/specs-go"

// defaultRules allows nothing, because Docker's default profile builds for Linux alone.
// A spec can be checked on other systems, but not run.
func defaultRules([]string) []specs.LinuxSyscall { return nil }
