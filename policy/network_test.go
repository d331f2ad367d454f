package policy_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// fullNetwork sets every key of the table but learn.
const fullNetwork = `
network.egress = "allowlist"
network.allow = ["*.github.com:443"]
network.presets = ["Python", "node", "python"]
network.allow_private = ["db:5432"]
network.deny = ["gist.github.com"]
network.resolvers = ["10.96.0.10"]
network.proxy = "http://proxy.corp:3128"
network.no_proxy = [".corp.example"]
network.proxy_auth_file = "/srv/secrets/proxy"
`

const learning = "traits = ['generated-code']\nnetwork.learn = true\n"

func entryTexts(entries []policy.Destination) string {
	var texts []string
	for _, entry := range entries {
		texts = append(texts, entry.String())
	}
	return strings.Join(texts, " ")
}

func parseProfile(settings string) (*policy.Policy, error) {
	return policy.Parse([]byte("version = 1\n[profiles.sandboxed]\n" + settings))
}

func networkOf(t *testing.T, settings string) policy.Network {
	_, network, err := withProfile(t, settings).ProfileNetwork("sandboxed")
	require.NoError(t, err)
	return network
}

func TestNetworkSettingsReachTheDecisionAndItsPlan(t *testing.T) {
	d := admit(t, withProfile(t, fullNetwork), "ctr-plain")
	n := d.Network
	assert.Equal(t, policy.EgressAllowlist, d.Egress)
	assert.Equal(t, "*.github.com:443", entryTexts(n.Allow))
	require.Len(t, n.Presets, 2)
	assert.Equal(t, "node", n.Presets[0].Name)
	assert.Equal(t, "pypi.org:443 files.pythonhosted.org:443", entryTexts(n.Presets[1].Entries))
	assert.Equal(t, "db:5432", entryTexts(n.AllowPrivate))
	assert.Equal(t, "gist.github.com", entryTexts(n.Deny))
	assert.Equal(t, "proxy.corp:3128", n.Proxy.String())
	assert.Equal(t, "*.corp.example", entryTexts(n.NoProxy))
	assert.Equal(t, "/srv/secrets/proxy", n.ProxyAuthFile)

	plan := planOf(t, d)
	loaded := parsePlan(t, marshal(t, plan))
	assert.Equal(t, n, loaded.Network)
	assert.Equal(t, plan.Settings, loaded.Settings)

	n.ResolvConf = ""
	assert.Equal(t, n, networkOf(t, fullNetwork))
}

func TestProfileNetworkSuggestsAName(t *testing.T) {
	_, _, err := policy.Default().ProfileNetwork("sandboxd")
	require.EqualError(t, err, "there is no profile sandboxd; did you mean sandboxed?")
	_, _, err = policy.Default().ProfileNetwork("Sandboxed")
	require.NoError(t, err)
}

func TestAnAllowListIsNoneOnlyIfEveryListIsEmpty(t *testing.T) {
	for settings, want := range map[string]policy.EgressMode{
		"":                             policy.EgressNone,
		"network.deny = 'a.test'":      policy.EgressNone,
		"network.allow = 'a.test'":     policy.EgressAllowlist,
		"network.presets = 'go'":       policy.EgressAllowlist,
		"network.allow_private = 'db'": policy.EgressAllowlist,
	} {
		p := withProfile(t, "traits = 'generated-code'\n"+settings)
		assert.Equal(t, want, admit(t, p, "ctr-plain").Egress, settings)
		mode, _, err := p.ProfileNetwork("sandboxed")
		require.NoError(t, err)
		assert.Equal(t, want, mode, settings)
	}
}

func TestInvalidNetworkSettings(t *testing.T) {
	proxy := func(url string) string { return "network = { egress = 'public', proxy = '" + url + "' }" }
	const withProxy = "network.egress = 'public'\nnetwork.proxy = 'http://p.test'\n"
	for settings, want := range map[string]string{
		"network.presets = ['pyton']":                        "did you mean python?",
		"network.allow_private = ['tcp://db']":               "is not a destination",
		"network = { egress = 'none', learn = true }":        "learn needs a network",
		"network.deny = ['a.test']":                          "deny cannot be enforced in profile sandboxed",
		"network.proxy = 'http://p.test'":                    "set network.egress to public or allowlist",
		"network = { egress = 'pubic', deny = 'a.b' }":       "did you mean public?",
		"network.no_proxy = ['a.test']":                      "no_proxy needs a proxy",
		"network.proxy_auth_file = '/a'":                     "proxy_auth_file needs a proxy",
		withProxy + "network.no_proxy = 'a.test,*'":          "would leave the proxy unused",
		withProxy + "network.no_proxy = 'http://a.test'":     "http://a.test is not a destination",
		withProxy + "network.proxy_auth_file = 'me:hunter2'": "is not an absolute path",

		proxy("http://me:hunter2@p.test"):  "network.proxy_auth_file",
		proxy("me:hunter2/%zz@p.test"):     "network.proxy_auth_file",
		proxy("http://me:hunter2"):         "is not the URL of an HTTP proxy",
		proxy("https://p.test"):            "has the scheme https",
		proxy("socks5://p.test:1080"):      "has the scheme socks5",
		proxy("http://p.test/proxy.pac"):   "has a path",
		proxy("http://p.test?key=hunter2"): "has a path or a query",
		proxy(""):                          "is not the URL",
		proxy("p.test:3128"):               "is not the URL",
		proxy("http://*.test"):             "is not the URL",
		proxy("http://p.test:0"):           "is not the URL",
		proxy("http://p.test:65536"):       "is not the URL",
		proxy("http://fd00::1:3128"):       "is not the URL",
		proxy("http://LocalHost.:3128"):    "bridge address",
		proxy("http://127.0.0.2:3128"):     "bridge address",
		proxy("http://0.0.0.0:3128"):       "bridge address",
		proxy("http://[::1]:3128"):         "bridge address",
		proxy("http://[::ffff:127.0.0.1]"): "bridge address",
	} {
		_, err := parseProfile(settings)
		var invalid *policy.ParseError
		require.ErrorAs(t, err, &invalid, settings)
		assert.Len(t, invalid.Problems, 1, settings)
		assert.Contains(t, err.Error(), want, settings)
		assert.NotContains(t, err.Error(), "hunter2", settings)
	}
}

func TestDenyAndProxyNeedAModeFromAnySource(t *testing.T) {
	for _, mode := range []string{"traits = 'untrusted-content'", "network.learn = true", "network.egress = 'public'"} {
		n := networkOf(t, mode+"\nnetwork.deny = 'a.test'\nnetwork.proxy = 'http://p.test'")
		assert.Len(t, n.Deny, 1, mode)
		assert.True(t, n.HasProxy(), mode)
	}
	assert.Empty(t, networkOf(t, "network = { deny = [], no_proxy = [] }").Deny)
}

func TestProxyForms(t *testing.T) {
	for url, want := range map[string]string{
		"http://p.test":          "p.test:80",
		"HTTP://P.Test:3128/":    "p.test:3128",
		"http://172.17.0.1:3128": "172.17.0.1/32:3128",
		"http://[fd00::1]":       "fd00::1/128:80",
		"http://[fd00::1]:3128":  "fd00::1/128:3128",
	} {
		assert.Equal(t, want, networkOf(t, "network = { egress = 'public', proxy = '"+url+"' }").Proxy.String())
	}
}

func TestNoProxyFollowsTheVariablesConventions(t *testing.T) {
	for value, want := range map[string]string{
		"['corp.test']":                       "corp.test *.corp.test",
		"['.Corp.test', '*.b.test']":          "*.corp.test *.b.test",
		"['corp.test:8080']":                  "corp.test:8080 *.corp.test:8080",
		"'localhost, 127.0.0.1,::1,,.svc,'":   "localhost *.localhost 127.0.0.1/32 ::1/128 *.svc",
		"['10.0.0.0/8', '[fd00::1]:443', '']": "10.0.0.0/8 fd00::1/128:443",
	} {
		n := networkOf(t, "network = { egress = 'public', proxy = 'http://p.test', no_proxy = "+value+" }")
		assert.Equal(t, want, entryTexts(n.NoProxy), value)
	}
}

// FuzzProxySettings checks that an accepted proxy is one remote host with a port, and that no problem quotes a password.
func FuzzProxySettings(f *testing.F) {
	f.Add("http://proxy.corp:3128/", ".corp.example, 10.0.0.0/8,db:5432")
	f.Add("http://me:pw@[fd00::1]", "*")
	f.Fuzz(func(t *testing.T, proxy, noProxy string) {
		if strings.ContainsAny(proxy+noProxy, "'\r\n") {
			return // It would end the TOML string.
		}
		const table = "[profiles.sandboxed.network]\negress = 'public'\n"
		_, err := parseProfile(table + "proxy = 'http://me:hunter2" + proxy + "@p.test'")
		require.Error(t, err)
		require.NotContains(t, err.Error(), "hunter2")

		p, err := parseProfile(table + "proxy = '" + proxy + "'\nno_proxy = '" + noProxy + "'")
		if err != nil {
			return
		}
		_, n, err := p.ProfileNetwork("sandboxed")
		require.NoError(t, err)
		require.True(t, n.HasProxy())
		require.True(t, policy.IsHostName(n.Proxy.Name) || n.Proxy.Prefix.IsSingleIP())
		require.False(t, n.Proxy.Prefix.Addr().IsLoopback())
		for _, entry := range append(n.NoProxy, n.Proxy) {
			again, err := policy.ParseDestination(entry.String())
			require.NoError(t, err)
			require.Equal(t, entry, again)
		}
	})
}

func TestTheProxyAuthFileCannotBeMounted(t *testing.T) {
	p := withProfile(t, fullNetwork)
	for _, source := range []string{"/srv/secrets/proxy", "/srv/secrets"} {
		assert.Contains(t, admit(t, p, "ctr-plain", bind(source, "ro")).Refusal(), "a proxy's credentials")
	}
	assert.Empty(t, admit(t, p, "ctr-plain", bind("/srv/secrets/other")).Violations)
}

func TestLearnRelaxesOnlyTheProfilesOwnTraits(t *testing.T) {
	traits := func(names string) change { return annotate(policy.AnnotationTraits, names) }
	for name, c := range map[string]struct {
		profile string
		edit    change
		want    policy.EgressMode
	}{
		"its own trait":        {learning, nothing, policy.EgressPublic},
		"open":                 {"network.learn = true", nothing, policy.EgressPublic},
		"audit mode":           {"network.learn = true\nmode = 'audit'", nothing, policy.EgressPublic},
		"a looser trait":       {learning, traits("multi-agent"), policy.EgressPublic},
		"the same trait again": {learning, traits("generated-code"), policy.EgressAllowlist},
		"an annotated mode":    {learning, annotate(policy.AnnotationEgress, "allowlist"), policy.EgressAllowlist},
		"none":                 {learning, annotate(policy.AnnotationEgress, "none"), policy.EgressNone},
	} {
		d := admit(t, withProfile(t, c.profile), "ctr-plain", c.edit)
		require.Empty(t, d.Violations, name)
		assert.Equal(t, c.want, d.Egress, name)
		assert.Equal(t, max(c.want, policy.EgressAllowlist), d.Network.Watched, name)
		assert.Equal(t, c.want == policy.EgressPublic, d.Network.Learn, name)
		changes := strings.Join(d.Changes, "\n")
		assert.Contains(t, changes, "network.learn", name)
		assert.NotContains(t, changes, "audit mode", name)
	}
	assert.True(t, admit(t, withProfile(t, learning), "ctr-plain").Spec.Process.NoNewPrivileges, "other floors hold")
}

func TestLearnInAPod(t *testing.T) {
	p := withProfile(t, learning)
	join := func(pod, app change) *policy.Decision {
		pause := planOf(t, admit(t, p, "kubelet-plain-pause", pod))
		return admit(t, p, "kubelet-plain-app", app, func(r *policy.Request) { r.Pod = pause.Decision() })
	}
	member := join(nothing, nothing)
	assert.Empty(t, member.Violations)
	assert.True(t, member.Network.Learn)

	for _, stricter := range []change{
		annotate(policy.AnnotationTraits, "generated-code"),
		annotate(policy.AnnotationEgress, "allowlist"),
	} {
		assert.Equal(t, []string{"pod.mismatch"}, checksOf(join(nothing, stricter).Violations))
		assert.Empty(t, join(stricter, stricter).Violations)

		inherited := join(stricter, nothing)
		assert.Equal(t, policy.EgressAllowlist, inherited.Egress)
		assert.False(t, inherited.Network.Learn)
	}
}

func TestDenyAndProxyNeedAGatewayInAuditModeToo(t *testing.T) {
	const auditMode = "backends = ['runc']\nmode = 'audit'\nnetwork.egress = 'public'\n"
	exec := &policy.ExecRequest{Process: readJSON[specs.Process](t, "exec/nerdctl-exec-privileged.json")}
	bypasses := map[string]change{
		"a backend with no gateway": backendIs(policy.BackendStatus{}),
		"the host's network":        namespace(specs.NetworkNamespace, "host"),
		"CAP_NET_ADMIN":             capability(bounding, "CAP_NET_ADMIN"),
	}
	for key, value := range map[string]string{"network.deny": "'a.test'", "network.proxy": "'http://p.test'"} {
		p := withProfile(t, auditMode+key+" = "+value)
		for name, bypass := range bypasses {
			assert.Empty(t, admit(t, withProfile(t, auditMode), "ctr-plain", bypass).Violations, name)
			assert.Contains(t, admit(t, p, "ctr-plain", bypass).Refusal(), key, name)
		}

		d := admit(t, p, "ctr-plain")
		require.Empty(t, d.Violations)
		assert.Equal(t, policy.EgressOpen, d.Egress)
		_, verdict := d.AdmitExec(exec)
		assert.Equal(t, []string{"floor.capability"}, checksOf(verdict.Violations))
	}
}

func TestEachNetworkSettingChangesTheFingerprint(t *testing.T) {
	const base = "network.egress = 'public'\n"
	const proxy = "network.proxy = 'http://p.test'\n"
	seen := map[string]string{}
	for _, settings := range []string{
		"", "network.presets = 'go'", "network.allow_private = 'a.test'", "network.deny = 'a.test'", "network.learn = true",
		proxy, proxy + "network.no_proxy = 'a.test'", proxy + "network.proxy_auth_file = '/etc/a'",
	} {
		fingerprint := admit(t, withProfile(t, base+settings), "ctr-plain").Fingerprint()
		assert.NotContains(t, seen, fingerprint, settings)
		seen[fingerprint] = settings
	}
}

func TestPresetsAreSortedCopiesOfExactNamesWithPorts(t *testing.T) {
	var names []string
	for _, preset := range policy.Presets() {
		names = append(names, preset.Name)
		assert.NotEmpty(t, preset.Entries, preset.Name)
		for _, entry := range preset.Entries {
			assert.True(t, policy.IsHostName(entry.Name), entry)
			assert.NotZero(t, entry.Port, entry)
		}
	}
	assert.Equal(t, []string{"apt", "github", "go", "java", "node", "python", "rust"}, names)

	before := slices.Clone(policy.Presets()[0].Entries)
	clear(policy.Presets()[0].Entries)
	clear(networkOf(t, "network.presets = 'apt'").Presets[0].Entries)
	assert.Equal(t, before, policy.Presets()[0].Entries)
}

func TestNetworkWarnings(t *testing.T) {
	lists := func(allow, deny string) string {
		return "network = { egress = 'allowlist', allow = '" + allow + "', deny = '" + deny + "' }"
	}
	const auditMode = "mode = 'audit'\n"
	for settings, want := range map[string]string{
		fullNetwork:                                                      "",
		learning + "network.presets = 'go'":                              "network.learn is on in profile sandboxed",
		auditMode + learning:                                             "network.learn is on",
		auditMode + "traits = 'tool-authority'":                          "set network.learn = true",
		auditMode + "traits = 'multi-agent'":                             "",
		"network.presets = 'go'":                                         "network.presets has no effect",
		"network = { egress = 'none', allow_private = 'db' }":            "network.allow_private has no effect",
		"network = { egress = 'none', deny = 'a.test' }":                 "network.deny has no effect",
		"network = { egress = 'public', allow_private = 'db' }":          "",
		"network = { egress = 'public', allow_private = '169.254.1.1' }": "never reaches a loopback or link-local",

		lists("a.b.test:443", "a.b.test"):     "network.deny covers all of a.b.test:443",
		lists("a.b.test:443", "*.test:443"):   "covers all of",
		lists("*.b.test", "*.b.test"):         "covers all of",
		lists("10.1.0.0/16:22", "10.0.0.0/8"): "covers all of",
		lists("a.b.test", "a.b.test:22"):      "",
		lists("b.test", "*.b.test"):           "",
		lists("*.b.test", "a.b.test"):         "",
		lists("10.0.0.0/8", "10.0.0.0/16"):    "",
	} {
		warnings := withProfile(t, settings).Warnings()
		if want == "" {
			assert.Empty(t, warnings, settings)
		} else if assert.Len(t, warnings, 1, settings) {
			assert.Contains(t, warnings[0].Message, want)
		}
	}
}

func TestARuleThatAnAuthorControlsMustNotOpenMoreOfTheNetwork(t *testing.T) {
	const (
		base  = "network.egress = 'allowlist'\n"
		deny  = "network.deny = 'a.test'\n"
		proxy = "network.proxy = 'http://p.test'\n"
		more  = "more of the network"
		route = "another route to the network"
	)
	for _, c := range []struct{ standard, chosen, want string }{
		{"", "network.presets = 'go'", more},
		{"", "network.allow_private = 'db'", more},
		{"", "network.learn = true", more},
		{deny, "", more},
		{proxy, "", route},
		{proxy, proxy + "network.no_proxy = 'a.test'", route},
		{proxy, proxy + "network.proxy_auth_file = '/etc/a'", route},
		{proxy + "network.presets = 'go'", proxy + deny, ""},
	} {
		const rule = "\n[[rules]]\nmatch.annotations.a = 'b'\nprofile = 'chosen'"
		warnings := withProfile(t, base+c.standard+"\n[profiles.chosen]\n"+base+c.chosen+rule).Warnings()
		if c.want == "" {
			assert.Empty(t, warnings, c)
		} else if assert.NotEmpty(t, warnings, c) {
			assert.Contains(t, warnings[len(warnings)-1].Message, c.want)
		}
	}
}
