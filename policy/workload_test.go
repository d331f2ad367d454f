package policy_test

import (
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func changesOf(d *policy.Decision) string { return strings.Join(d.Changes, "\n") }

func TestSetuidIsTheSandboxsAndNoNewPrivilegesEachContainers(t *testing.T) {
	p := withProfile(t, "setuid = true")
	assert.False(t, admit(t, policy.Default(), "docker26-plain").Setuid)
	assert.True(t, planOf(t, admit(t, p, "docker26-plain")).Decision().Setuid)

	pause := admit(t, p, "kubelet-plain-pause")
	assert.True(t, pause.Setuid)
	assert.True(t, pause.Spec.Process.NoNewPrivileges)

	generated := admit(t, p, "docker26-plain", annotate(policy.AnnotationTraits, "generated-code"))
	assert.False(t, generated.Setuid)
	assert.True(t, generated.Spec.Process.NoNewPrivileges)
}

func TestASharedRootNeedsABackendThatCanServeIt(t *testing.T) {
	const shims = "\n[backends.kata]\nshim = 'io.containerd.kata.v2'\nisolation = 'vm'" +
		"\n[backends.crun]\nshim = 'io.containerd.crun.v1'\nisolation = 'container'"
	backends := map[string]bool{"runc": true, "gvisor": true, "crun": true, "firecracker": false, "kata": false}
	for backend, serves := range backends {
		d := admit(t, withProfile(t, "rootfs = 'shared'\nbackends = '"+backend+"'"+shims), "docker26-plain")
		require.Equal(t, serves, d.Admitted(), backend)
		if serves {
			assert.True(t, planOf(t, d).Decision().SharedRootfs, backend)
			assert.False(t, d.Ephemeral, backend)
		}
	}
	assert.False(t, admit(t, policy.Default(), "docker26-plain").SharedRootfs)
}

func TestTheDecisionNamesWhatWouldOtherwiseSurprise(t *testing.T) {
	const deadPort, lostWork = "no published port can be reached", "commit, cp and build miss them"
	for _, c := range []struct {
		profile, spec, change string
		want                  bool
	}{
		{"network.egress = 'allowlist'", "docker26-plain", deadPort, true},
		{"traits = 'generated-code'", "kubelet-plain-pause", deadPort, true},
		{"traits = 'generated-code'\nnetwork.presets = 'python'", "docker26-plain", deadPort, false},
		{"network.egress = 'allowlist'\nmode = 'audit'", "docker26-plain", deadPort, false},
		{"rootfs = 'ephemeral'", "docker26-plain", lostWork, true},
		{"rootfs = 'ephemeral'", "docker20-readonly", lostWork, false},
		{"rootfs = 'shared'", "docker26-plain", lostWork, false},
		{"limits = { lifetime = '1h', grace = '30s' }", "docker26-plain", "SIGTERM for 30s before the end", true},
	} {
		d := admit(t, withProfile(t, c.profile), c.spec)
		require.Empty(t, d.Violations)
		assert.Equal(t, c.want, strings.Contains(changesOf(d), c.change), "%s: %s", c.profile, d.Changes)
	}
}

func TestThePidsLimitBecomesAnRlimitOnGVisor(t *testing.T) {
	files := specs.POSIXRlimit{Type: "RLIMIT_NOFILE", Soft: 10, Hard: 20}
	nproc := func(soft, hard uint64) specs.POSIXRlimit {
		return specs.POSIXRlimit{Type: "RLIMIT_NPROC", Soft: soft, Hard: hard}
	}
	for name, c := range map[string]struct {
		profile     string
		asked, want []specs.POSIXRlimit
	}{
		"no limit":        {"", []specs.POSIXRlimit{files}, []specs.POSIXRlimit{files}},
		"on runc":         {"limits.pids = 100\n" + onRunc, nil, nil},
		"added":           {"limits.pids = 100", []specs.POSIXRlimit{files}, []specs.POSIXRlimit{files, nproc(100, 100)}},
		"a higher rlimit": {"limits.pids = 100", []specs.POSIXRlimit{nproc(50, 500)}, []specs.POSIXRlimit{nproc(50, 100)}},
		"a lower rlimit":  {"limits.pids = 100", []specs.POSIXRlimit{nproc(50, 60)}, []specs.POSIXRlimit{nproc(50, 60)}},
	} {
		d := admit(t, withProfile(t, c.profile), "ctr-plain", process(func(p *specs.Process) { p.Rlimits = c.asked }))
		assert.Equal(t, c.want, d.Spec.Process.Rlimits, name)
		assert.Equal(t, !assert.ObjectsAreEqual(c.asked, c.want), strings.Contains(changesOf(d), "RLIMIT_NPROC"), name)
	}

	d := admit(t, policy.Default(), "ctr-plain",
		linux(func(l *specs.Linux) { l.Resources.Pids = &specs.LinuxPids{Limit: new(int64(100))} }))
	for limit, admitted := range map[int64]bool{0: true, 99: true, 100: true, 101: false, -1: false} {
		_, verdict := d.AdmitUpdate(&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: &limit}})
		assert.Equal(t, admitted, verdict.Admitted(), limit)
		assert.Equal(t, limit == 99, len(verdict.Changes) == 1, limit)
	}
}
