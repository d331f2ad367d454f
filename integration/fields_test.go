package integration

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	ctdseccomp "github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestFieldsThatReachBeyondTheContainerAreRefused(t *testing.T) {
	realtime := func(p *specs.Process) { p.Scheduler = &specs.Scheduler{Policy: specs.SchedFIFO, Priority: 1} }
	// To the kernel, process 0 is the writer itself.
	moveProcess := &specs.LinuxResources{Unified: map[string]string{"cgroup.procs": "0"}}
	onEachBackend(t, "limits.cpus = 1", func(t *testing.T, h *host) {
		for check, change := range map[string]func(*specs.Spec){
			"cgroup.setting":    func(s *specs.Spec) { s.Linux.Resources.Unified = moveProcess.Unified },
			"resource.priority": func(s *specs.Spec) { realtime(s.Process) },
			"resource.oom":      func(s *specs.Spec) { s.Process.OOMScoreAdj = new(-1000) },
			"spec.unsupported":  func(s *specs.Spec) { s.VM = &specs.VM{Kernel: specs.VMKernel{Path: t.TempDir()}} },
		} {
			h.requireCreateRefused(check, editSpec(change))
		}

		c := h.startIdle(editSpec(func(s *specs.Spec) {
			s.Process.OOMScoreAdj = new(-998)
			s.Process.Scheduler = &specs.Scheduler{Policy: specs.SchedBatch, Nice: 5}
		}))
		_, err := c.addExec("true", nil, realtime)
		h.requireRefused("resource.priority", err)
		h.requireRefused("cgroup.setting", c.task.Update(h.ctx, containerd.WithResources(moveProcess)))
		assert.Equal(t, "ran\n", c.exec("echo ran").stdout)
	})
}

func withSeccompProfile(defaultAction specs.LinuxSeccompAction, rules ...specs.LinuxSyscall) oci.SpecOpts {
	return editSpec(func(s *specs.Spec) {
		s.Linux.Seccomp = &specs.LinuxSeccomp{DefaultAction: defaultAction, Syscalls: rules}
	})
}

func TestASeccompProfileKeepsTheDefaultsProtection(t *testing.T) {
	const script = `mkdir /tmp/d && echo mkdir; kill -CONT $$ && echo cont; kill -0 $$ && echo probe
		ip link >/dev/null || echo no-netlink; ifconfig lo >/dev/null || echo no-inet; unshare -U true && echo unshare; true`
	denyMkdir := specs.LinuxSyscall{Names: []string{"mkdir", "mkdirat"}, Action: specs.ActErrno}
	denyCont := specs.LinuxSyscall{
		Names: []string{"kill"}, Action: specs.ActErrno, Args: []specs.LinuxSeccompArg{
			{Index: 1, Op: specs.OpEqualTo, Value: uint64(unix.SIGCONT)},
		},
	}
	// This one must be merged with the default's own conditions on socket.
	denyNetlink := specs.LinuxSyscall{
		Names: []string{"socket"}, Action: specs.ActErrno, ErrnoRet: new(uint(unix.EAFNOSUPPORT)),
		Args: []specs.LinuxSeccompArg{
			{Op: specs.OpEqualTo, Value: unix.AF_NETLINK},
			{Index: 2, Op: specs.OpEqualTo, Value: unix.NETLINK_ROUTE},
		},
	}
	// containerd's default profile, with unshare added.
	allowList := editSpec(func(s *specs.Spec) {
		s.Linux.Seccomp = ctdseccomp.DefaultProfile(s)
		s.Linux.Seccomp.Syscalls = append(s.Linux.Seccomp.Syscalls,
			specs.LinuxSyscall{Names: []string{"unshare"}, Action: specs.ActAllow})
	})
	onEachBackend(t, "", func(t *testing.T, h *host) {
		if !h.usesHostKernel() {
			t.Skip("only a container on the host's kernel gets the default seccomp profile")
		}
		stock := newHost(t, h.daemon, "default")
		stock.backend = "stock"
		for _, tc := range []struct {
			name, want string
			profile    oci.SpecOpts
		}{
			{"a deny-list", "cont\nprobe\n", withSeccompProfile(specs.ActAllow, denyMkdir)},
			{"conditions", "mkdir\nprobe\nno-netlink\n", withSeccompProfile(specs.ActAllow, denyCont, denyNetlink)},
			{"logging", "mkdir\ncont\nprobe\n",
				withSeccompProfile(specs.ActAllow, specs.LinuxSyscall{Names: []string{"unshare"}, Action: specs.ActLog})},
			{"an empty profile", "mkdir\ncont\nprobe\n", withSeccompProfile("")},
			{"an allow-list", "mkdir\ncont\nprobe\n", allowList},
		} {
			assert.Equal(t, tc.want+"unshare\n", stock.run(script, tc.profile).stdout, tc.name)
			c := h.newContainer(newID(), script, tc.profile).start(nil)
			assert.Equal(t, tc.want, c.finish().stdout, tc.name)
			assert.Contains(t, strings.Join(h.auditRecords(c.ID())[0].Changes, "\n"), "seccomp profile", tc.name)
			c.remove()
		}
	})
}

// Without no-new-privileges, runc loads the filter before it drops capabilities.
func TestASeccompProfileCannotFakeTheDropOfCapabilities(t *testing.T) {
	faked := []oci.SpecOpts{oci.WithNewPrivileges, withSeccompProfile(specs.ActAllow, specs.LinuxSyscall{
		Names: []string{"prctl"}, Action: specs.ActErrno, ErrnoRet: new(uint(0)),
		Args: []specs.LinuxSeccompArg{{Op: specs.OpEqualTo, Value: unix.PR_CAPBSET_DROP}},
	})}
	onEachBackend(t, "", func(t *testing.T, h *host) {
		h.requireCreateRefused("seccomp.errno", faked...)
		if h.backend == "runc" {
			const show = "grep CapEff /proc/self/status"
			waived := h.withProfile("runc", "waive = ['seccomp.errno']")
			assert.NotEqual(t, waived.run(show).stdout, waived.run(show, faked...).stdout,
				"the check guards against something real")
		}
	})
}

func TestAFloodOfHooksLeavesAShortRecord(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		refusal := h.requireCreateRefused("spec.limit", editSpec(func(s *specs.Spec) {
			s.Hooks = &specs.Hooks{Poststop: slices.Repeat([]specs.Hook{{Path: "/none"}}, 100_000)}
		}))
		assert.Contains(t, refusal, "hooks.poststop has 100000 entries and the limit is 256")
		assert.Less(t, len(readFile(h.auditLog)), 1024)
	})
}

// cliIn2GiB runs the command line with 2 GiB of address space, on a file with the given contents.
func cliIn2GiB(t *testing.T, contents string, args ...string) (output string, code int) {
	file := writeFile(t, filepath.Join(t.TempDir(), "input"), contents)
	shell := []string{"-c", `ulimit -v 2097152 && exec "$@"`, "sh", filepath.Join(binDir, "bulkhead")}
	cmd := exec.CommandContext(t.Context(), "sh", slices.Concat(shell, args, []string{file})...)
	out, _ := cmd.CombinedOutput()
	require.NotNil(t, cmd.ProcessState)
	return string(out[:min(len(out), 4096)]), cmd.ProcessState.ExitCode()
}

func TestHugeInputsAreRefusedInBoundedMemory(t *testing.T) {
	output, _ := cliIn2GiB(t, `{"ociVersion":"1.3.0","mounts":[`+strings.Repeat("{},", 2_700_000)+"{}]}", "check")
	assert.Contains(t, output, "300,000 values")

	var patterns, rules strings.Builder
	for i := range 10_000 {
		fmt.Fprintf(&patterns, "'%s%d',", strings.Repeat("a{999}", 15), i)
		fmt.Fprintf(&rules, "[profiles.p%d]\n[[rules]]\nmatch.namespace = 'n'\nprofile = 'q%[1]d'\n", i)
	}
	for want, text := range map[string]string{
		"past the limit of 250000 steps":    "profiles.a.monitor.redact = [" + patterns.String() + "]",
		"there is no profile q0; define it": rules.String(),
	} {
		output, code := cliIn2GiB(t, "version = 1\n"+text, "policy", "validate")
		assert.Contains(t, output, want)
		assert.Equal(t, 2, code)
	}
}

func TestValidateWarnsOfARuleThatAnAuthorCanOptOutOf(t *testing.T) {
	const (
		profiles = "version = 1\n[profiles.tenant]\ntraits = ['multi-tenant']\n"
		chosen   = "[[rules]]\nname = 'fast'\nmatch.annotations.fast = 'yes'\nprofile = 'sandboxed'\n"
		assigned = "[[rules]]\nname = 'tenants'\nmatch.pod_namespace = 'tenant-*'\nprofile = 'tenant'\n"
	)
	output, code := cliIn2GiB(t, profiles+chosen+assigned, "policy", "validate")
	assert.Contains(t, output, "fast lets a workload's author opt out of tenants on line 8")
	assert.Zero(t, code)

	output, code = cliIn2GiB(t, profiles+assigned+chosen, "policy", "validate")
	assert.NotContains(t, output, "opt out")
	assert.Zero(t, code)
}
