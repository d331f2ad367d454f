package admission

import (
	"cmp"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

func TestAnEndlessSpecIsRefused(t *testing.T) {
	_, err := ReadSpec("/dev/zero")
	assert.ErrorIs(t, err, ErrSpecTooLarge)
}

func TestASpecOfTooManyValuesIsNotDecoded(t *testing.T) {
	mounts := `"mounts":[` + strings.Repeat("{},", 2_700_000) + "{}]}"
	for _, start := range []string{"{", "\ufeff{", `{"unknown":1e999,`} {
		_, err := ParseSpec([]byte(start + mounts))
		assert.ErrorIs(t, err, ErrSpecTooLarge, start)
	}

	spec, err := ParseSpec([]byte(`{"process":{"env":[` + strings.Repeat(`"A=b",`, 1<<18-1) + `"A=b"]}}`))
	require.NoError(t, err)
	assert.Len(t, spec.Process.Env, 1<<18)
}

// FuzzSpec checks that no spec makes admission panic, and that an admitted spec is admitted again in the form in which
// the backend reads it.
func FuzzSpec(f *testing.F) {
	for _, name := range []string{
		"ctr-plain", "ctr-privileged", "docker26-volume", "nerdctl-init", "kubelet-volumes-app", "kubelet-userns-pause",
	} {
		data, err := os.ReadFile(specDir + name + ".json")
		require.NoError(f, err)
		f.Add(data, name)
	}
	const minimal = `{"process":{"args":["a"],"cwd":"/"},"root":{"path":"r"},"linux":{},"hooks":{"poststop":[{}]},"mounts":[{}]}`
	f.Add([]byte(minimal), "")

	const lenientProfile = `
[profiles.sandboxed]
mode = "audit"
backends = ["runc"]
gpu = true
limits = { memory = "1Gi", cpus = 1, pids = 9 }`
	policies := []Policy{newTestAdmitter(f, testPolicy).Policy, newTestAdmitter(f, testPolicy+lenientProfile).Policy}
	namespaces := []string{"default", "k8s.io", "moby"}

	f.Fuzz(func(t *testing.T, data []byte, stream string) {
		spec, err := ParseSpec(data)
		if err != nil {
			return
		}
		request := policy.Request{Namespace: namespaces[len(stream)%len(namespaces)], Spec: spec, Logs: []string{stream}}
		for _, p := range policies {
			checkAdmissionIsStable(t, p, request)
		}
	})
}

func checkAdmissionIsStable(t *testing.T, p Policy, request policy.Request) {
	asked := request.Spec
	decision := p.Admit(&request)
	require.NotContains(t, decision.Refusal(), "\n")
	if !decision.Admitted() {
		return
	}

	written, err := json.Marshal(decision.Spec)
	require.NoError(t, err)
	request.Spec, err = ParseSpec(written)
	require.NoError(t, err)
	require.Empty(t, p.Admit(&request).Violations)

	decision.AdmitExec(&policy.ExecRequest{Process: asked.Process})
	decision.AdmitUpdate(cmp.Or(asked.Linux.Resources, &specs.LinuxResources{}))
}
