package policy_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// admit decides a real client's spec with the given edits, and checks that Admit leaves the request unchanged.
func admit(t *testing.T, p *policy.Policy, name string, edits ...change) *policy.Decision {
	r := request(t, name)
	all(edits...)(r)
	before, _ := json.Marshal(r.Spec)
	d := p.Admit(r)
	after, _ := json.Marshal(r.Spec)
	require.JSONEq(t, string(before), string(after), "Admit must not change the request")
	return d
}

// without makes the named backends unavailable on the host.
func without(missing ...string) change {
	return func(r *policy.Request) {
		host(r).Backend = func(b policy.Backend) policy.BackendStatus {
			if slices.Contains(missing, b.Name) {
				return policy.BackendStatus{Problem: "it is missing; install it"}
			}
			return policy.BackendStatus{Version: "1.5.3", Egress: []policy.EgressMode{policy.EgressNone}}
		}
	}
}

func TestChoiceOfBackend(t *testing.T) {
	const withKata = "backends = ['gvisor', 'kata']\ntraits = ['multi-tenant']\n" +
		"[backends.kata]\nshim = 'io.containerd.kata.v2'\nisolation = 'vm'"
	gpu := device("/dev/nvidia0", "c", 195, 0)
	for name, c := range map[string]struct {
		profile string
		edit    change
		want    string
	}{
		"the first":                  {"backends = ['runc', 'gvisor']", nothing, "runc"},
		"a step up":                  {"backends = ['runc', 'gvisor']", without("runc"), "gvisor"},
		"no step down":               {"backends = ['gvisor', 'runc']", without("gvisor"), ""},
		"no step down from a VM":     {"backends = ['firecracker', 'gvisor']", without("firecracker"), ""},
		"a weaker one by name":       {"backends = ['gvisor', 'runc']", annotate(policy.AnnotationBackend, "runc"), "runc"},
		"only the one that is named": {"", all(annotate(policy.AnnotationBackend, "gvisor"), without("gvisor")), ""},
		"any trait rules out runc": {"backends = ['runc', 'gvisor']", annotate(policy.AnnotationTraits, "multi-agent"),
			"gvisor"},
		"even when it is named": {"backends = ['runc', 'gvisor']\ntraits = ['generated-code']",
			annotate(policy.AnnotationBackend, "runc"), ""},
		"a VM for regulated data":      {"", annotate(policy.AnnotationTraits, "regulated-data"), "firecracker"},
		"a GPU rules out Firecracker":  {"backends = ['firecracker']\ngpu = true", gpu, ""},
		"a disk limit":                 {"limits.disk = '1GiB'", nothing, "firecracker"},
		"a disk limit, ephemeral":      {"limits.disk = '1GiB'\nrootfs = 'ephemeral'", nothing, "gvisor"},
		"another shim meets its floor": {withKata, nothing, "kata"},
	} {
		d := admit(t, withProfile(t, c.profile), "ctr-plain", c.edit)
		assert.Equal(t, c.want, d.Backend.Name, name)
		assert.Equal(t, c.want != "", d.Admitted(), name)
	}
	assert.True(t, admit(t, withProfile(t, "gpu = true"), "ctr-plain", gpu, bind("/usr/lib/libcuda.so.1", "ro")).GPU)
	assert.False(t, admit(t, withProfile(t, "gpu = true"), "ctr-plain").GPU)
}

func TestTheFirstRuleThatMatchesGivesTheProfile(t *testing.T) {
	p := withProfile(t, `
[profiles.a]
[profiles.b]
[[rules]]
match = { namespace = ["ci", "build-*"], annotations = { example.com.team = "x/*" } }
profile = "a"
[[rules]]
name = "pods"
match.pod_namespace = "default"
profile = "b"
[[rules]]
match = { namespace = "ci" }
profile = "b"`)
	in := func(namespace string) change { return func(r *policy.Request) { r.Namespace = namespace } }
	team := annotate("example.com.team", "x/y/z")
	for want, d := range map[string]*policy.Decision{
		"a rule 1":    admit(t, p, "ctr-plain", in("build-7"), team),
		"b rule 3":    admit(t, p, "ctr-plain", in("ci")),
		"b pods":      admit(t, p, "kubelet-plain-app"),
		"sandboxed ":  admit(t, p, "ctr-plain", team),
		"sandboxed  ": admit(t, p, "ctr-plain", annotate("io.kubernetes.cri.sandbox-namespace", "default")),
	} {
		assert.Equal(t, strings.TrimSpace(want), strings.TrimSpace(d.Profile+" "+d.Rule))
	}
}

func TestEgressIsTheStrictestOfProfileTraitsAndAnnotation(t *testing.T) {
	const allow = "network.allow = ['pypi.org:443']\n"
	for _, c := range []struct {
		profile string
		edit    change
		want    policy.EgressMode
	}{
		{"", nothing, policy.EgressOpen},
		{"", annotate(policy.AnnotationTraits, "untrusted-content"), policy.EgressPublic},
		{"", annotate(policy.AnnotationTraits, "generated-code"), policy.EgressNone},
		{allow, annotate(policy.AnnotationTraits, "generated-code,untrusted-content"), policy.EgressAllowlist},
		{allow + "traits = ['tool-authority']", annotate(policy.AnnotationEgress, "public"), policy.EgressAllowlist},
		{allow + "network.egress = 'allowlist'\nmode = 'audit'", nothing, policy.EgressOpen},
		{allow + "network.egress = 'allowlist'\nmode = 'audit'\ntraits = ['multi-agent']", nothing, policy.EgressPublic},
	} {
		assert.Equal(t, c.want, admit(t, withProfile(t, c.profile), "ctr-plain", c.edit).Egress, c.profile)
	}
}

func TestAPodIsFixedByItsPauseContainer(t *testing.T) {
	p := withProfile(t, "[profiles.other]\n[[rules]]\nmatch.annotations.team = 'other'\nprofile = 'other'")
	join := func(pod change, app change) *policy.Decision {
		pause := admit(t, p, "kubelet-plain-pause", pod)
		require.True(t, pause.Admitted())
		return admit(t, p, "kubelet-plain-app", app, func(r *policy.Request) { r.Pod = pause })
	}
	for fix, app := range map[string]change{
		"set io.bulkhead.backend=firecracker on the pod":   annotate(policy.AnnotationBackend, "firecracker"),
		"set io.bulkhead.traits=generated-code on the pod": annotate(policy.AnnotationTraits, "generated-code"),
		"set io.bulkhead.egress=none on the pod":           annotate(policy.AnnotationEgress, "none"),
		"matches on the pod":                               annotate("team", "other"),
	} {
		d := join(nothing, app)
		assert.Equal(t, []string{"pod.mismatch"}, checksOf(d.Violations))
		assert.Contains(t, d.Refusal(), fix)
		assert.Empty(t, join(app, app).Violations, fix)
	}
	inherited := join(annotate(policy.AnnotationTraits, "generated-code,regulated-data"), nothing)
	assert.Equal(t, policy.Firecracker, inherited.Backend.Name)
	assert.Equal(t, policy.EgressNone, inherited.Egress)
	assert.True(t, inherited.Spec.Process.NoNewPrivileges)
}

func TestHardeningFillsGapsOnRuncAlone(t *testing.T) {
	d := admit(t, withProfile(t, onRunc), "crictl-app")
	assert.True(t, d.DefaultSeccomp, "CVE-2022-0492")
	assert.Contains(t, d.Spec.Linux.MaskedPaths, "/proc/kcore")
	assert.Contains(t, d.Spec.Linux.ReadonlyPaths, "/proc/sys")
	assert.Len(t, d.Changes, 3)
	assert.Empty(t, admit(t, withProfile(t, onRunc), "docker26-plain").Changes)
	assert.Empty(t, admit(t, policy.Default(), "crictl-app").Changes)
	assert.True(t, admit(t, withProfile(t, onRunc), "ctr-plain", withSeccomp(specs.ActAllow)).DefaultSeccomp)

	waived := admit(t, withProfile(t, onRunc+"\nwaive = ['harden.seccomp', 'harden.paths']"), "crictl-app")
	assert.Empty(t, waived.Changes)
	assert.Equal(t, []string{"harden.paths", "harden.seccomp"}, checksOf(waived.Waived))
}

func TestTheBackendGetsOnlyListedAnnotationsAndResolvedDestinations(t *testing.T) {
	d := admit(t, withProfile(t, "mode = 'audit'\nannotations.allow = ['example.com/*']"), "ctr-plain",
		annotate("dev.gvisor.flag.network", "host"), annotate("io.kubernetes.cri.sandbox-id", "victim"), annotate("other", "x"),
		annotate("example.com/a", "kept"), annotate("nerdctl/name", "kept"),
		files(map[string]string{"/var/run": "../run"}), mount("bind", "/srv", "/var/run/secrets"))
	assert.Equal(t, map[string]string{"example.com/a": "kept", "nerdctl/name": "kept"}, d.Spec.Annotations)
	assert.Equal(t, "/run/secrets", d.Spec.Mounts[len(d.Spec.Mounts)-1].Destination)
}

func TestExecs(t *testing.T) {
	for exec, c := range map[string]struct{ container, want string }{
		"docker20-exec":            {"docker20-plain", ""},
		"nerdctl-exec":             {"nerdctl-plain", ""},
		"kubelet-exec":             {"kubelet-plain-app", ""},
		"docker20-exec-privileged": {"docker20-plain", "exec.privilege"},
		"nerdctl-exec-privileged":  {"nerdctl-plain", "exec.privilege"},
	} {
		d := admit(t, policy.Default(), c.container, annotate(policy.AnnotationTraits, "generated-code"))
		got, verdict := d.AdmitExec(&policy.ExecRequest{Process: readJSON[specs.Process](t, "exec/"+exec+".json")})
		require.Equal(t, c.want, strings.Join(checksOf(verdict.Violations), ","), exec)
		if c.want == "" {
			assert.True(t, got.NoNewPrivileges, exec)
			assert.Equal(t, d.Spec.Process.Capabilities, got.Capabilities, exec)
		}
	}

	d := admit(t, policy.Default(), "ctr-plain", process(func(p *specs.Process) { p.ApparmorProfile = "default" }))
	for want, exec := range map[string]policy.ExecRequest{
		"":                {Process: &specs.Process{Args: []string{"id"}, Cwd: "/"}},
		"exec.privilege":  {Process: &specs.Process{Args: []string{"id"}, Cwd: "/", ApparmorProfile: "unconfined"}},
		"process.cwd":     {Process: &specs.Process{Args: []string{"/id"}, Cwd: "/proc/self/fd/7"}},
		"process.program": {Process: &specs.Process{Args: []string{"/proc/self/exe"}, Cwd: "/"}},
		"log.uri":         {Process: &specs.Process{Args: []string{"id"}, Cwd: "/"}, Logs: []string{"binary:///bin/sh"}},
		"spec.invalid":    {},
	} {
		got, verdict := d.AdmitExec(&exec)
		assert.Equal(t, want, strings.Join(checksOf(verdict.Violations), ","))
		assert.True(t, want != "" && got == nil || got.ApparmorProfile == "default")
	}
}

func TestUpdates(t *testing.T) {
	const mib = 1 << 20
	// The pod asks for 128 MiB and half a CPU.
	d := admit(t, withProfile(t, "limits = { memory = '100MiB', cpus = 1, pids = 50 }"), "kubelet-volumes-app",
		linux(func(l *specs.Linux) { l.Resources.Unified = map[string]string{"memory.max": "max", "memory.high": "1"} }))
	r := d.Spec.Linux.Resources
	assert.Equal(t, []int64{100 * mib, 100 * mib, 50_000, 50},
		[]int64{*r.Memory.Limit, *r.Memory.Swap, *r.CPU.Quota, *r.Pids.Limit})
	assert.Equal(t, map[string]string{"memory.high": "1"}, r.Unified)

	// Each update, and what is applied. Nothing is, if it is refused.
	for update, want := range map[string]string{
		`{"cpu":{"cpus":"0"}}`:                      `{"cpu":{"cpus":"0"}}`,
		`{"memory":{"limit":5000000}}`:              `{"memory":{"limit":5000000,"swap":104857600}}`,
		`{"memory":{"limit":134217728}}`:            `{"memory":{"limit":104857600,"swap":104857600}}`,
		`{"memory":{"limit":134217729}}`:            `null`,
		`{"memory":{"limit":-1}}`:                   `null`,
		`{"memory":{"limit":5000000,"swap":-1}}`:    `null`,
		`{"cpu":{"quota":100000}}`:                  `{"cpu":{"quota":100000,"period":100000}}`,
		`{"cpu":{"quota":100001}}`:                  `null`,
		`{"cpu":{"quota":50000,"period":1000}}`:     `null`,
		`{"cpu":{"quota":100000,"period":1000}}`:    `null`,
		`{"cpu":{"period":1000}}`:                   `null`,
		`{"pids":{"limit":-1}}`:                     `null`,
		`{"pids":{"limit":0}}`:                      `{"pids":{"limit":50}}`,
		`{"unified":{"pids.max":"max"}}`:            `{}`,
		`{"devices":[{"allow":true,"access":"r"}]}`: `null`,
	} {
		var asked specs.LinuxResources
		require.NoError(t, json.Unmarshal([]byte(update), &asked))
		applied, verdict := d.AdmitUpdate(&asked)
		got, _ := json.Marshal(applied)
		assert.JSONEq(t, want, string(got), update)
		assert.Equal(t, want != "null", verdict.Admitted(), update)
	}
}

func TestARefusalIsOneSafeLine(t *testing.T) {
	hostile := "/etc/\"a\"\n\x1b[2J\u202e" + strings.Repeat("x", 3000)
	d := admit(t, policy.Default(), "ctr-plain", func(r *policy.Request) {
		for range 100 {
			bind(hostile)(r)
		}
	})
	assert.Len(t, d.Violations, 100)
	assert.Regexp(t, `^[ !#-~]+; mount a copy of the files that are needed \| and 84 more; see the audit log$`, d.Refusal())
	assert.Less(t, len(d.Refusal()), 16<<10)
}

func TestAnExecCannotBypassTheEgressMode(t *testing.T) {
	exec := &policy.ExecRequest{Process: readJSON[specs.Process](t, "exec/nerdctl-exec-privileged.json")}
	for profile, want := range map[string]string{
		"backends = ['runc']\nnetwork.egress = 'public'":   "floor.capability",
		"backends = ['runc']":                              "",
		"backends = ['gvisor']\nnetwork.egress = 'public'": "",
	} {
		_, verdict := admit(t, withProfile(t, profile+"\nwaive = ['exec.privilege']"), "nerdctl-plain").AdmitExec(exec)
		assert.Equal(t, want, strings.Join(checksOf(verdict.Violations), ","), profile)
	}
}
