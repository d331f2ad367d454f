package sandbox_test

import (
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/network/secret"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/control"
)

const (
	auditMode = "mode = 'audit'\n"
	readOnly  = "\n[[profiles.sandboxed.http]]\nhosts = ['a.example:443']\nallow = ['GET /**']\n"
)

// reloadTo edits the policy and reloads it twice, since the second time must change nothing more.
func (f *fixture) reloadTo(settings string) (control.Outcome, egress.Rules) {
	f.WritePolicy(settings)
	outcome := f.mustAsk(reload).Outcome
	assert.False(f.t, f.mustAsk(reload).Outcome.Changed, "the second reload")
	return outcome, f.Host.Gateways()[0].Rules()
}

// naming returns another profile, which makes a file a protected path.
func naming(file string) string {
	return fmt.Sprintf("\n[profiles.other]\nnetwork = { egress = 'public', ca_file = %q }\n", file)
}

func newCertificate(t *testing.T) string {
	authority, err := secret.NewAuthority()
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: authority.Certificate}))
}

func TestAReloadChangesTheTablesAndKeepsTheKeys(t *testing.T) {
	for _, mode := range []string{"", auditMode} {
		withManager(t, mode+withClientSecret, func(t *testing.T, f *fixture) {
			c := f.run("app", withEnv("KEY="+realValue(1)))
			keys := f.Host.Gateways()[0].Rules().Keys
			assert.Equal(t, control.Outcome{}, f.mustAsk(reload).Outcome)

			outcome, rules := f.reloadTo(mode + listed + secretTable("", "x.b.example") + "headers = ['X-Key']" + readOnly)
			assert.Equal(t, control.Outcome{Changed: true}, outcome)
			assert.Equal(t, []policy.Secret{
				{Env: "KEY", Hosts: []policy.Destination{f.destination("x.b.example")}, Headers: []string{"x-key"}},
			}, rules.Secrets)
			assert.Len(t, rules.HTTP, 1)
			assert.Equal(t, mode != "", rules.AuditHTTP)
			assert.Equal(t, keys, rules.Keys)

			outcome, rules = f.reloadTo(mode + listed)
			assert.Equal(t, control.Outcome{Changed: true}, outcome)
			assert.False(t, rules.Intercepts())
			assert.Equal(t, []string{f.keyOf("app")}, valuesOf("KEY", f.exec(c, "KEY="+realValue(1))))
			assert.NotContains(t, valuesOf("KEY", f.exec(c, "KEY="+realValue(2)))[0], marker)

			outcome, rules = f.reloadTo(mode + withClientSecret)
			assert.Equal(t, control.Outcome{Changed: true}, outcome, "a secret that it started with can come back")
			assert.Len(t, rules.Secrets, 1)
			assert.Len(t, rules.Keys.Credentials, 2)
		})
	}
}

func TestAReloadReadsTheFilesAndABadOneChangesNothing(t *testing.T) {
	dir := t.TempDir()
	roots := filepath.Join(dir, "roots.pem")
	first := writeFile(t, filepath.Join(dir, "first"), realValue(1))
	second := filepath.Join(dir, "second")
	settings := func(file string) string {
		return fmt.Sprintf("network = { egress = 'public', ca_file = %q }", roots) + secretTable(file, "a.example") +
			naming(second)
	}

	withManager(t, settings(first), func(t *testing.T, f *fixture) {
		writeFile(t, roots, "not PEM")
		request := f.Request("app")
		_, err := f.Manager.Admit(t.Context(), request)
		require.ErrorContains(t, err, "has no certificate in PEM")
		f.AssertNothingLeft(request)

		writeFile(t, roots, newCertificate(t))
		f.run("app")
		before := f.Host.Gateways()[0].Rules()

		f.WritePolicy(settings(second))
		_, err = f.ask(reload)
		require.ErrorContains(t, err, "nothing was changed: the file of secret KEY")
		writeFile(t, second, realValue(2))
		writeFile(t, roots, strings.Repeat(newCertificate(t), 4000))
		_, err = f.ask(reload)
		require.ErrorContains(t, err, "is larger than 1 MiB")
		assert.Equal(t, before, f.Host.Gateways()[0].Rules())

		certificate := newCertificate(t)
		writeFile(t, roots, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: []byte("key")}))+certificate)
		_, rules := f.reloadTo(settings(second))
		assert.Equal(t, second, rules.Secrets[0].File)
		assert.Equal(t, certificate, string(rules.Keys.Roots))

		writeFile(t, roots, newCertificate(t))
		require.NoError(t, os.Remove(second))
		assert.True(t, f.mustAsk(reload).Outcome.Changed, "new roots are a change, and a withdrawn key is no obstacle")
	})
}

func TestAReloadTakesNoFileThatTheSandboxCouldHaveMounted(t *testing.T) {
	dir := t.TempDir()
	settings := func(prefix, proxy, host string) string {
		return fmt.Sprintf("network = { egress = 'public', ca_file = %q, proxy = %q, proxy_auth_file = %q }",
			prefix+"roots", proxy, prefix+"auth") + secretTable(prefix+"key", host)
	}
	for i, prefix := range []string{dir + "/old-", dir + "/new-"} {
		writeFile(t, prefix+"roots", newCertificate(t))
		writeFile(t, prefix+"auth", fmt.Sprint("ann:", i))
		writeFile(t, prefix+"key", realValue(i))
	}

	withManager(t, settings(dir+"/old-", "http://p.example", "a.example"), func(t *testing.T, f *fixture) {
		f.run("app")
		before := f.Host.Gateways()[0].Rules()

		outcome, rules := f.reloadTo(settings(dir+"/new-", "http://p.example", "a.example"))
		assert.Equal(t, before, rules)
		require.Len(t, outcome.Skipped, 3)
		for i, file := range []string{"key", "roots", "auth"} {
			assert.Regexp(t, "is now .*/new-"+file+", .*; move the file to /etc/bulkhead", outcome.Skipped[i])
		}

		_, rules = f.reloadTo(settings(dir+"/new-", "http://q.example", "b.example"))
		assert.Empty(t, rules.Secrets, "the old key was never meant for that host")
		assert.Empty(t, rules.ProxyAuth, "nor were the old credentials for that proxy")
	})
}

func TestAReloadSaysWhichSecretsItCannotApply(t *testing.T) {
	file := writeFile(t, filepath.Join(t.TempDir(), "key"), realValue(1))
	withManager(t, listed+secretTable("", "*.b.example"), func(t *testing.T, f *fixture) {
		f.run("app")
		other := strings.Replace(secretTable("", "a.example"), "KEY", "OTHER", 1)

		outcome, rules := f.reloadTo(listed + secretTable(file, "x.b.example") + other)
		require.Len(t, outcome.Skipped, 2)
		assert.Contains(t, outcome.Skipped[0], "secret KEY cannot switch")
		assert.Contains(t, outcome.Skipped[1], "secret OTHER is new")
		assert.Equal(t, []policy.Secret{{Env: "KEY", Hosts: []policy.Destination{f.destination("x.b.example")}}}, rules.Secrets)

		_, rules = f.reloadTo(listed + secretTable(file, "a.example"))
		assert.Empty(t, rules.Secrets, "the client's value was never meant for that host")
	})
}

func TestAReloadTellsASandboxWithNoNetworkOfANewSecret(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app", func(spec *specs.Spec) { spec.Annotations["io.bulkhead.egress"] = "none" })
		f.WritePolicy(withClientSecret + readOnly)

		outcome := f.mustAsk(reload).Outcome
		assert.False(t, outcome.Changed)
		require.Len(t, outcome.Skipped, 1)
		assert.Contains(t, outcome.Skipped[0], "secret KEY is new")
	})
}

func TestAReloadDoesNotPutEnforcedRulesInAuditMode(t *testing.T) {
	for mode, skipped := range map[string]string{"": "has changed in mode", auditMode: "audit mode cannot be turned on"} {
		withManager(t, mode+listed+readOnly, func(t *testing.T, f *fixture) {
			// The annotation holds in audit mode too, which would otherwise leave egress open.
			f.run("app", func(spec *specs.Spec) { spec.Annotations["io.bulkhead.egress"] = "allowlist" })
			_, rules := f.reloadTo(listed + readOnly)
			assert.False(t, rules.AuditHTTP)

			outcome, rules := f.reloadTo(auditMode + listed + readOnly)
			assert.Contains(t, strings.Join(outcome.Skipped, "\n"), skipped)
			assert.Len(t, rules.HTTP, 1)
			assert.False(t, rules.AuditHTTP)
		})
	}
}

func TestAReloadDeniesTheHostsOfRulesThatNeedACA(t *testing.T) {
	withManager(t, listed, func(t *testing.T, f *fixture) {
		f.run("app")
		outcome, rules := f.reloadTo(listed + readOnly)

		require.Len(t, outcome.Skipped, 1)
		assert.Contains(t, outcome.Skipped[0], "network.deny instead: a.example:443; start the container again")
		assert.False(t, rules.Intercepts())
		assert.False(t, f.passes("a.example"))
		assert.True(t, f.passes("x.b.example"))

		f.reloadTo(listed)
		assert.True(t, f.passes("a.example"))
	})

	withManager(t, auditMode+listed, func(t *testing.T, f *fixture) {
		f.run("app")
		outcome, _ := f.reloadTo(auditMode + listed + readOnly)

		require.Len(t, outcome.Skipped, 1)
		assert.Contains(t, outcome.Skipped[0], "it has no CA")
		assert.False(t, outcome.Changed, "audit mode would have blocked nothing")
	})
}
