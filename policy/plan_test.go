package policy_test

import (
	"bytes"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// fullProfile has a setting of every type that a plan stores.
const fullProfile = `
backends = ["runc", "gvisor"]
traits = ["generated-code"]
rootfs = "ephemeral"
gpu = true
waive = ["capability.dangerous"]
limits = { memory = "64MiB", cpus = 0.5, pids = 50, disk = "1GiB", lifetime = "1h" }
mounts.allow = []
capabilities.allow = ["SYS_NICE"]
hooks.allow = ["/opt/hook"]
loggers.allow = ["/opt/logger"]
annotations.allow = ["example.com/*"]
network = { egress = "allowlist", allow = ["pypi.org:443", "10.0.5.0/24"], resolvers = ["10.96.0.10"] }
monitor.events = ["exec"]
monitor.redact = ["ghp_[a-z]+"]
monitor.rules = [
  { event = "exec", action = "deny", program = "/bin/nc" },
  { event = "connect", action = "kill", address = "10.0.0.0/8:22", count = 3, within = "1m" },
]
`

func planOf(t *testing.T, d *policy.Decision) *policy.Plan {
	plan, err := d.Plan()
	require.NoError(t, err)
	return plan
}

func parsePlan(t *testing.T, data []byte) *policy.Plan {
	plan, err := policy.ParsePlan(data)
	require.NoError(t, err)
	return plan
}

// storedPlan returns a plan as version 1 wrote it, under fullProfile. Never regenerate the file.
func storedPlan(t *testing.T) []byte {
	data, err := os.ReadFile("testdata/plan-v1.json")
	require.NoError(t, err)
	return data
}

func TestAPlanSurvivesARoundTrip(t *testing.T) {
	for _, name := range []string{"ctr-plain", "nerdctl-volume", "docker26-plain", "kubelet-volumes-app"} {
		t.Run(name, func(t *testing.T) {
			d := admit(t, withProfile(t, fullProfile), name)
			plan := planOf(t, d)
			stored := marshal(t, plan)
			loaded := parsePlan(t, stored)

			assert.JSONEq(t, string(stored), string(marshal(t, loaded)))
			assert.Equal(t, plan.Settings, loaded.Settings)
			assert.JSONEq(t, string(marshal(t, d)), string(marshal(t, loaded.Decision())))
			assert.Equal(t, d.Fingerprint(), loaded.Decision().Fingerprint())
		})
	}
}

func TestAStoredPlanAdmitsThePodsLaterContainers(t *testing.T) {
	pause := admit(t, withProfile(t, fullProfile), "kubelet-plain-pause")
	loaded := parsePlan(t, marshal(t, planOf(t, pause)))
	inPod := func(r *policy.Request) { r.Pod = loaded.Decision() }

	same := admit(t, withProfile(t, fullProfile), "kubelet-plain-app", inPod)
	assert.Empty(t, same.Violations)
	edited := admit(t, withProfile(t, fullProfile+"mode = 'audit'"), "kubelet-plain-app", inPod)
	assert.Equal(t, []string{"pod.mismatch"}, checksOf(edited.Violations))
}

func TestAVersion1PlanIsStillReadAndEnforced(t *testing.T) {
	plan := parsePlan(t, storedPlan(t))
	assert.Equal(t, policy.GVisor, plan.Backend.Name)
	assert.Equal(t, policy.IsolationSandbox, plan.Backend.Isolation)
	assert.Equal(t, policy.EgressAllowlist, plan.Egress)
	assert.Equal(t, []string{"/bin/nc"}, plan.Monitor.Hidden)

	current := admit(t, withProfile(t, fullProfile), "ctr-plain")
	assert.Equal(t, planOf(t, current).Settings, plan.Settings)
	assert.Equal(t, current.Fingerprint(), plan.Decision().Fingerprint())

	process, verdict := plan.AdmitExec(&policy.ExecRequest{Process: &specs.Process{Args: []string{"id"}, Cwd: "/"}})
	require.Empty(t, verdict.Violations)
	assert.True(t, process.NoNewPrivileges)

	_, verdict = plan.AdmitUpdate(&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: new(int64(51))}})
	assert.Equal(t, []string{"limits.ceiling"}, checksOf(verdict.Violations))
}

func TestANewerOrDamagedPlanIsRefused(t *testing.T) {
	const version = `"version": 1`
	newer := fmt.Sprintf(`"version": %d`, policy.PlanVersion+1)
	stored := storedPlan(t)
	for _, c := range []struct{ from, to, want string }{
		{version, newer, "upgrade bulkhead"},
		{version, newer + `, "profile": {}`, "upgrade bulkhead"},
		{version + ",", "", "no valid version"},
		{version, version + `, "secrets": []`, "unknown field"},
		{`"egress": 2`, `"egress": 9`, "unknown egress mode"},
		{`"Isolation": 1`, `"Isolation": 9`, "unknown isolation"},
		{`"generated-code"`, `"other"`, "unknown trait"},
		{`"profile": "sandboxed"`, `"profile": "other"`, "not those of its profile"},
		{`"ghp_[a-z]+"`, "null", "a redact pattern is null"},
	} {
		_, err := policy.ParsePlan([]byte(strings.Replace(string(stored), c.from, c.to, 1)))
		assert.ErrorContains(t, err, c.want, c.to)
	}

	_, err := policy.ParsePlan(stored[:len(stored)/2])
	assert.ErrorContains(t, err, "read the plan")
	_, err = policy.ParsePlan([]byte(`{"version": 1}`))
	assert.ErrorContains(t, err, "a spec lacks")
}

func TestOnlyAnAdmittedDecisionHasAPlan(t *testing.T) {
	_, err := admit(t, policy.Default(), "ctr-privileged").Plan()
	assert.ErrorContains(t, err, "a refused request has no plan")
	_, err = new(policy.Decision).Plan()
	assert.ErrorContains(t, err, "did not come from Admit")
}

// wipe zeroes, in place, everything that can be reached from v through exported fields.
func wipe(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		wipe(v.Elem())
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				wipe(value)
			}
		}
	case reflect.Slice:
		for i := range v.Len() {
			wipe(v.Index(i))
		}
	case reflect.Map:
		v.Clear()
	}
	if v.CanSet() {
		v.SetZero()
	}
}

func TestAPlanNeverChanges(t *testing.T) {
	r := request(t, "nerdctl-volume")
	d := withProfile(t, fullProfile).Admit(r)
	plan := planOf(t, d)
	before := marshal(t, plan)

	process, verdict := plan.AdmitExec(&policy.ExecRequest{Process: &specs.Process{Args: []string{"id"}, Cwd: "/"}})
	require.Empty(t, verdict.Violations)
	resources, verdict := plan.AdmitUpdate(&specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: new(int64(8 << 20))}})
	require.Empty(t, verdict.Violations)

	for name, value := range map[string]reflect.Value{
		"the request":           reflect.ValueOf(r),
		"the decision":          reflect.ValueOf(d),
		"a second plan":         reflect.ValueOf(planOf(t, d)),
		"the plan's decision":   reflect.ValueOf(plan.Decision()),
		"an exec's process":     reflect.ValueOf(process),
		"an update's resources": reflect.ValueOf(resources),
	} {
		wipe(value)
		require.True(t, bytes.Equal(before, marshal(t, plan)), "the plan shares memory with %s", name)
	}
}
