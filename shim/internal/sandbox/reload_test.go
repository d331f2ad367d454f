package sandbox_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

var reload = control.Request{Reload: true}

func TestAReloadReplacesTheProfilesRulesAndKeepsTheChanges(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		pause := f.run("app", sandboxtest.Pause("app"))
		digest := pause.Record().PolicyDigest
		f.mustAsk(f.allowing("granted.example", 0))
		f.mustAsk(f.revoking("x.b.example"))
		assert.Equal(t, control.Outcome{}, f.mustAsk(reload).Outcome)

		f.WritePolicy(`network = { egress = "allowlist", allow = ["*.b.example", "c.example"] }`)
		assert.False(t, f.passes("c.example"), "an edit alone changes nothing")
		assert.Equal(t, control.Outcome{Changed: true}, f.mustAsk(reload).Outcome)

		for name, want := range map[string]bool{
			"a.example": false, "c.example": true, "gist.b.example": true, "granted.example": true, "x.b.example": false,
		} {
			assert.Equal(t, want, f.passes(name), name)
		}
		assert.NotEqual(t, digest, pause.Record().PolicyDigest)
		last := f.AuditRecords()[len(f.AuditRecords())-1]
		assert.Equal(t, []string{"reload", f.PolicyPath}, []string{last.Action, last.Policy})

		// A later member is admitted under the pod's first policy.
		f.run("member", sandboxtest.MemberOf("app"))
	})
}

func TestAReloadNeverLoosensTheMode(t *testing.T) {
	const (
		open  = ""
		none  = `network.egress = "none"`
		learn = `network = { egress = "allowlist", learn = true }`
	)
	for _, c := range []struct {
		from, to string
		want     policy.EgressMode
		skipped  string
	}{
		{filtered, listed, policy.EgressAllowlist, ""},
		{learn, listed, policy.EgressAllowlist, ""},
		{learn, none, policy.EgressNone, ""},
		{listed, `network.egress = "allowlist"`, policy.EgressAllowlist, ""},
		{open, open, policy.EgressOpen, ""},
		{none, none, policy.EgressNone, ""},
		{listed, filtered, policy.EgressAllowlist, "cannot be loosened to public"},
		{listed, open, policy.EgressAllowlist, "cannot be loosened to open"},
		{listed, learn, policy.EgressAllowlist, "learn cannot be turned on"},
		{filtered, learn, policy.EgressPublic, "learn cannot be turned on"},
		{none, listed, policy.EgressNone, "cannot be given one"},
		{open, listed, policy.EgressOpen, "started with open egress"},
		{listed, listed + "\nlimits.pids = 50", policy.EgressAllowlist, "changed in limits"},
	} {
		withManager(t, c.from, func(t *testing.T, f *fixture) {
			f.run("app")
			f.WritePolicy(c.to)
			skipped := f.mustAsk(reload).Outcome.Skipped

			rules := f.mustAsk(control.Request{Show: true}).Status.Rules
			assert.Equal(t, c.want, rules.Enforced, c)
			assert.Equal(t, c.want, rules.Watched, c)
			assert.False(t, rules.Learn, c)
			if c.skipped == "" {
				assert.Empty(t, skipped, c)
				return
			}
			require.Len(t, skipped, 1, c)
			assert.Contains(t, skipped[0], c.skipped)
			if c.from == listed {
				assert.True(t, f.passes("a.example"), "both policies allow it")
				assert.False(t, f.passes("other.example"))
			}
		})
	}
}

func TestAModeThatAReloadHasTightenedStaysTight(t *testing.T) {
	withManager(t, filtered, func(t *testing.T, f *fixture) {
		c := f.run("app")
		digest := c.Record().PolicyDigest
		f.WritePolicy(listed)
		f.mustAsk(reload)

		f.WritePolicy(filtered)
		assert.Len(t, f.mustAsk(reload).Outcome.Skipped, 1)
		assert.False(t, f.passes("other.example"))
		assert.NotEqual(t, digest, c.Record().PolicyDigest)
	})
}

func TestABrokenPolicyChangesNothing(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		f.WritePolicy(`network.egress = "sideways"`)

		_, err := f.ask(reload)
		require.ErrorContains(t, err, "sideways")
		assert.True(t, f.passes("a.example"))
		assert.Empty(t, f.changes())
	})
}

func TestOnlyTheGatewayGetsTheProxysCredentials(t *testing.T) {
	path := filepath.Join(t.TempDir(), "auth")
	settings := fmt.Sprintf(`network = { egress = "public", proxy = "http://proxy.example:3128", proxy_auth_file = %q }`, path)
	withManager(t, settings, func(t *testing.T, f *fixture) {
		request := f.Request("app")
		_, err := f.Manager.Admit(t.Context(), request)
		require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
		require.ErrorContains(t, err, "network.proxy_auth_file cannot be read")
		f.AssertNothingLeft(request)

		require.NoError(t, os.WriteFile(path, []byte("ann:s3cret-1\n"), 0o600))
		c := f.run("app")
		gateway := f.Host.Gateways()[0]
		assert.Equal(t, "ann:s3cret-1", gateway.Config.ProxyAuth)

		require.NoError(t, os.WriteFile(path, []byte("ann:s3cret-2\n"), 0o600))
		assert.True(t, f.mustAsk(reload).Outcome.Changed)
		require.NoError(t, os.WriteFile(path, []byte("s3cret-3\n"), 0o600))
		_, err = f.ask(reload)
		require.ErrorContains(t, err, "has no colon")
		assert.Equal(t, "ann:s3cret-2", gateway.Rules().ProxyAuth)

		visible, err := json.Marshal([]any{f.mustAsk(control.Request{Show: true}), c.Record(), f.AuditRecords()})
		require.NoError(t, err)
		assert.NotContains(t, string(visible), "s3cret")
	})
}
