package policy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// reload starts a container under one profile, stores its plan, and reloads that under another.
func reload(t *testing.T, before, after string, edits ...change) policy.Reloaded {
	plan := planOf(t, admit(t, withProfile(t, before), "ctr-plain", edits...))
	result, err := withProfile(t, after).Reload(parsePlan(t, marshal(t, plan)))
	require.NoError(t, err)
	return result
}

func TestReloadingTheSamePolicyChangesNothing(t *testing.T) {
	for _, settings := range []string{"", fullProfile, fullNetwork, learning, "traits = 'generated-code'"} {
		d := admit(t, withProfile(t, settings), "ctr-plain")
		assert.Equal(t, policy.Reloaded{Egress: d.Egress, Network: d.Network}, reload(t, settings, settings), settings)
	}
}

func TestAReloadGivesTheNewNetworkSettings(t *testing.T) {
	d := admit(t, withProfile(t, fullNetwork), "ctr-plain")
	require.NotEmpty(t, d.Network.ResolvConf)
	assert.Equal(t, policy.Reloaded{Egress: d.Egress, Network: d.Network}, reload(t, "network.egress = 'public'", fullNetwork))
}

func TestAReloadKeepsEveryFloor(t *testing.T) {
	const allow = "network.allow = 'a.test'\n"
	trait := annotate(policy.AnnotationTraits, " Multi-Agent, tool-authority")
	mode := annotate(policy.AnnotationEgress, " Public")
	for name, c := range map[string]struct {
		before, after string
		edit          change
		want          policy.EgressMode
	}{
		"a trait that was removed":       {allow + "traits = 'generated-code'", allow, nothing, policy.EgressAllowlist},
		"a trait that was added":         {allow, allow + "traits = 'generated-code'", nothing, policy.EgressAllowlist},
		"an annotated trait under learn": {allow, learning, trait, policy.EgressAllowlist},
		"an annotated mode":              {"", "network.egress = 'none'\nmode = 'audit'", mode, policy.EgressPublic},
		"a list that has become empty":   {fullNetwork, "network.egress = 'allowlist'", nothing, policy.EgressAllowlist},
		"the end of learning":            {learning, "traits = 'generated-code'", nothing, policy.EgressAllowlist},
		"no floor":                       {fullNetwork, "", nothing, policy.EgressOpen},
	} {
		result := reload(t, c.before, c.after, c.edit)
		assert.Equal(t, c.want, result.Egress, name)
		assert.False(t, result.Network.Learn, name)
	}
}

func TestAReloadGivesAModuleNoNetwork(t *testing.T) {
	const wasm = "backends = ['wasm']\n"
	isModule := func(r *policy.Request) { host(r).Module = func(int, string) bool { return true } }
	result := reload(t, wasm, wasm+fullNetwork, program("/a.wasm"), isModule)
	assert.Equal(t, policy.Reloaded{Egress: policy.EgressNone, Network: policy.Network{Watched: policy.EgressNone}}, result)
}

func TestAReloadNamesWhatItCannotApply(t *testing.T) {
	assert.Equal(t, []string{"profile sandboxed has changed in backends, traits, rootfs, gpu, limits, monitor, mode, waive, " +
		"mounts, capabilities, hooks, loggers, annotations, which only a new container gets"},
		reload(t, "", fullProfile+"mode = 'audit'").Skipped)

	assert.Equal(t, []string{"profile sandboxed has changed in rootfs, setuid, which only a new container gets"},
		reload(t, "", "rootfs = 'shared'\nsetuid = true").Skipped)

	const rule = "[profiles.other]\nnetwork.egress = 'none'\n[[rules]]\nmatch.namespace = 'default'\nprofile = 'other'"
	result := reload(t, "", rule)
	assert.Equal(t, []string{"the policy would now choose profile other, but a running sandbox keeps sandboxed"}, result.Skipped)
	assert.Equal(t, policy.EgressOpen, result.Egress)

	_, err := policy.Default().Reload(planOf(t, admit(t, withProfile(t, rule), "ctr-plain")))
	assert.ErrorContains(t, err, "no longer has profile other")
}

func TestProfileDigest(t *testing.T) {
	const other = "[profiles.other]\n"
	const rule = "[[rules]]\nmatch.namespace = 'ci'\nprofile = 'other'\n"
	digest := func(text string) string { return withProfile(t, text).ProfileDigest("Sandboxed") }
	original := digest(fullProfile + other + rule)
	assert.Len(t, original, 64)
	assert.Equal(t, original, digest("\n# A comment.\n"+fullProfile+other+"gpu = true\n"+rule))

	for _, edited := range []string{
		fullProfile + "mode = 'audit'\n" + other + rule,
		fullNetwork + other + rule,
		fullProfile + other,
		fullProfile + other + rule + "match.annotations.a = 'b'",
	} {
		assert.NotEqual(t, original, digest(edited), edited)
	}
	const redact = "monitor.events = 'exec'\nmonitor.redact = "
	assert.NotEqual(t, digest(redact+"'a+'"), digest(redact+"'b+'"))
	assert.NotEqual(t, digest(other), parse(t, "version = 1\ndefault_profile = 'other'\n"+other).ProfileDigest("sandboxed"))
	assert.Empty(t, policy.Default().ProfileDigest("other"))
}
