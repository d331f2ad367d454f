package policy_test

import (
	"io/fs"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

const (
	componentHeader = "\x00asm\x0d\x00\x01\x00"
	allowList       = "network = { egress = 'allowlist', allow = ['api.example.com:443'] }\n"
)

// entrypoint makes a file with the given content and mode the container's program.
func entrypoint(name, content string, mode fs.FileMode) change {
	return all(program(name), func(r *policy.Request) {
		host(r).Entry = func(_ int, p string) (policy.Entry, error) {
			if p != name {
				return policy.Entry{}, fs.ErrNotExist
			}
			return policy.Entry{Mode: mode}, nil
		}
		host(r).Header = func(int, string) []byte { return []byte(content) }
		host(r).Module = func(int, string) bool { return strings.HasPrefix(content, "\x00asm\x01") }
	})
}

var (
	aScript    = entrypoint("/main.ts", "console.log(1)", 0o644)
	aComponent = entrypoint("/tool", componentHeader, 0o644)
)

func TestEachProgramGoesToTheBackendForItsFormat(t *testing.T) {
	p := withProfile(t, "backends = ['v8', 'component', 'gvisor', 'wasm']")
	for _, test := range []struct{ name, content, backend string }{
		{"/a.js", "1", policy.V8},
		{"/a.mts", "", policy.V8},
		{"/a.js", "#!/usr/bin/env node", policy.GVisor},
		{"/a.js", "\x7fELF", policy.GVisor},
		{"/a.py", "print(1)", policy.GVisor},
		{"/a.js", componentHeader, policy.Component},
		{"/a.wasm", "\x00asm\x01\x00\x00\x00", policy.Wasm},
	} {
		d := admit(t, p, "ctr-plain", entrypoint(test.name, test.content, 0o755))
		assert.Equal(t, test.backend, d.Backend.Name, "%q", test)
		assert.Equal(t, test.backend == policy.Wasm, len(d.PassedOver) > 0, "an engine is passed over in silence: %q", test)
		assert.Equal(t, test.backend != policy.GVisor, d.Module == test.name, "%q", test)
	}
}

func TestARefusedScriptOrComponentIsToldAFixThatWorks(t *testing.T) {
	for backend, workload := range map[string]change{policy.V8: aScript, policy.Component: aComponent} {
		d := admit(t, policy.Default(), "ctr-plain", workload)
		assert.Contains(t, d.Refusal(), "put "+backend+" first in the backends of profile sandboxed")
		assert.True(t, admit(t, withProfile(t, "backends = ['"+backend+"', 'gvisor']"), "ctr-plain", workload).Admitted())
	}

	d := admit(t, withProfile(t, "traits = ['generated-code']"), "ctr-plain", aScript)
	assert.Contains(t, d.Refusal(), "start it with an interpreter that is in the image")
	d = admit(t, withProfile(t, "backends = ['v8', 'gvisor']\nlimits.disk = '1GiB'"), "ctr-plain", aScript)
	assert.Contains(t, d.Refusal(), "remove the limit) (gvisor: it cannot run the script /main.ts)")
	d = admit(t, withProfile(t, "backends = ['v8', 'component']"), "kubelet-plain-pause", nothing)
	assert.Contains(t, d.Refusal(), "set io.bulkhead.backend=v8 on the pod")
}

func TestAnEngineNeverLowersIsolationOnItsOwn(t *testing.T) {
	p := withProfile(t, "backends = ['gvisor', 'v8']")
	d := admit(t, p, "ctr-plain", aScript)
	assert.Contains(t, d.Refusal(), "it is weaker than gvisor")
	assert.True(t, admit(t, p, "ctr-plain", aScript, annotate(policy.AnnotationBackend, policy.V8)).Admitted())

	withoutGVisor := func(r *policy.Request) {
		host(r).Backend = func(b policy.Backend) policy.BackendStatus {
			if b.Name == policy.GVisor {
				return policy.BackendStatus{Problem: "it is missing"}
			}
			return policy.BackendStatus{}
		}
	}
	d = admit(t, withProfile(t, "backends = ['v8', 'gvisor', 'runc']"), "ctr-plain", withoutGVisor)
	assert.Contains(t, d.Refusal(), "(runc: it is weaker than gvisor")
}

func TestAnEarlierPolicyKeepsItsShimsAndItsPrograms(t *testing.T) {
	for name, workload := range map[string]change{policy.V8: aScript, policy.Component: aComponent} {
		p := withProfile(t, "backends = ['"+name+"']\n[backends."+name+"]\nshim = 'io.containerd.other.v1'\nisolation = 'vm'")
		for _, d := range []*policy.Decision{admit(t, p, "ctr-plain", workload), admit(t, p, "ctr-plain", nothing)} {
			require.True(t, d.Admitted(), d.Refusal())
			assert.Equal(t, policy.Backend{Name: name, Shim: "io.containerd.other.v1", Isolation: policy.IsolationVM}, d.Backend)
			assert.Equal(t, policy.EgressOpen, d.Egress)
		}
	}

	withoutHeader := func(r *policy.Request) { host(r).Header = nil }
	asBefore := admit(t, policy.Default(), "ctr-plain", entrypoint("/cli.js", "#!/bin/node", 0o755), withoutHeader)
	assert.Equal(t, policy.GVisor, asBefore.Backend.Name, asBefore.Refusal())

	// The host may have a binfmt_misc handler.
	d := admit(t, withProfile(t, "backends = ['runc']"), "ctr-plain", entrypoint("/a.js", "1", 0o755))
	assert.True(t, d.Admitted(), d.Refusal())
}

func TestAnEngineHasANetworkOnlyBehindAnAllowList(t *testing.T) {
	for settings, want := range map[string]policy.EgressMode{
		"":                             policy.EgressNone,
		"network.egress = 'public'":    policy.EgressNone,
		"network.egress = 'allowlist'": policy.EgressNone,
		"mode = 'audit'\nnetwork.egress = 'allowlist'": policy.EgressNone,
		allowList: policy.EgressAllowlist,
	} {
		p := withProfile(t, "backends = ['v8', 'component']\n"+settings)
		for _, workload := range []change{aScript, aComponent} {
			d := admit(t, p, "ctr-plain", workload)
			require.True(t, d.Admitted(), d.Refusal())
			assert.Equal(t, want, d.Egress, settings)
			assert.Equal(t, want, d.Network.Watched, settings)
			saysSo := strings.Contains(strings.Join(d.Changes, "\n"), "gave it no network")
			assert.Equal(t, want == policy.EgressNone, saysSo, settings)
			assert.NotContains(t, strings.Join(d.Changes, "\n"), "left egress", settings)
			assert.True(t, d.OnHostKernel())
		}
	}

	learning := withProfile(t, "backends = ['v8']\nnetwork = { egress = 'allowlist', learn = true }")
	assert.Equal(t, policy.EgressPublic, admit(t, learning, "ctr-plain", aScript).Egress)

	inAuditMode := withProfile(t, "backends = ['v8']\nmode = 'audit'\n"+allowList)
	onHostNetwork := linux(func(l *specs.Linux) { l.Namespaces = []specs.LinuxNamespace{{Type: specs.MountNamespace}} })
	assert.Equal(t, policy.EgressAllowlist, admit(t, inAuditMode, "ctr-plain", aScript).Network.Watched)
	assert.Equal(t, policy.EgressNone, admit(t, inAuditMode, "ctr-plain", aScript, onHostNetwork).Egress)
}

func TestAReloadGivesAnEngineNewRulesButNoNetwork(t *testing.T) {
	withList := withProfile(t, "backends = ['v8']\n"+allowList)
	for before, want := range map[*policy.Policy]policy.EgressMode{
		withProfile(t, "backends = ['v8']"): policy.EgressNone,
		withList:                            policy.EgressAllowlist,
	} {
		plan, err := admit(t, before, "ctr-plain", aScript).Plan()
		require.NoError(t, err)
		reloaded, err := withList.Reload(plan)
		require.NoError(t, err)
		assert.Equal(t, want, reloaded.Egress)
	}
}

func TestAnEnginesOwnFilterIsAmongTheChanges(t *testing.T) {
	d := admit(t, withProfile(t, "backends = ['v8']"), "ctr-plain", aScript,
		linux(func(l *specs.Linux) { l.Seccomp = &specs.LinuxSeccomp{DefaultAction: specs.ActErrno} }),
		process(func(p *specs.Process) { p.ApparmorProfile = "docker-default" }))
	assert.Contains(t, d.Changes, "replaced its seccomp profile with the filter of v8")
	assert.Contains(t, d.Changes, "replaced its AppArmor profile docker-default with the jail of v8")
	assert.False(t, d.DefaultSeccomp)
}
