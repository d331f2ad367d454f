package integration

import (
	"encoding/base64"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This file follows a secret's value from the client or its file to the server, and checks that it goes nowhere else.

// sendKey returns a command that sends a variable to a host, as the password of Basic authentication. It needs
// withKeySender.
func sendKey(variable, host string) string {
	return fmt.Sprintf(`/test/goclient http "https://agent:$%s@%s/"`, variable, host)
}

// copyOfGoClient returns a directory that a container can mount at /test. That of the original is protected.
func copyOfGoClient(t testing.TB) string {
	dir := t.TempDir()
	shell(t, "cp "+toolsDir+"/goclient "+dir)
	return dir
}

func withKeySender(t testing.TB, env ...string) oci.SpecOpts {
	return oci.Compose(bind(copyOfGoClient(t), "/test", "ro"), oci.WithEnv(env))
}

// takeKeys returns the password in each request since the last call.
func (api *apiServers) takeKeys() (keys []string) {
	for _, request := range api.take() {
		credentials, _ := base64.StdEncoding.DecodeString(strings.TrimPrefix(request.authorization, "Basic "))
		keys = append(keys, strings.TrimPrefix(string(credentials), "agent:"))
	}
	return keys
}

// startKeySender starts an idle container that is connected to the fake internet.
func (api *apiServers) startKeySender(h *host, env ...string) *container {
	ns, _ := api.inet.newConnectedNetns(h)
	return h.newContainer(newID(), "exec sleep 10000", ns.spec(), withKeySender(h, env...)).start(nil)
}

func TestSecretsReachTheServerAndAreNowhereInTheSandbox(t *testing.T) {
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	file := t.TempDir() + "/token"
	profile := api.profile(secretTable("KEY", "", "api.test:443"), secretTable("TOKEN", file, "git.test"))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		key, token, execsKey := newRealKey(), newRealKey(), newRealKey()
		_ = os.Remove(file)
		assert.Contains(t, h.requireCreateRefused("secret.invalid"), file)

		writeFile(t, file, token+"\n")
		ns, _ := api.inet.newConnectedNetns(t)
		script := sendKey("KEY", "api.test") + "; " + sendKey("TOKEN", "git.test") + "; echo ready; sleep 10000; : " + key
		c := h.newContainer(newID(), script, ns.spec(), withKeySender(t, "KEY="+key, "BOTH="+key+","+token)).start(nil)
		c.awaitOutput("ready")
		require.Equal(t, []string{key, token}, api.takeKeys(), c.stderr.String())

		// An exec is filled from the client's copy of the spec, which has the real key. It may also bring another.
		c.succeeds(sendKey("KEY", "api.test"))
		withOwnKey := func(p *specs.Process) { p.Env = []string{"PATH=/bin", "KEY=" + execsKey} }
		own := c.startExec(sendKey("KEY", "api.test")+"; echo ready; sleep 10000", nil, withOwnKey)
		own.awaitOutput("ready")
		assert.Equal(t, []string{key, execsKey}, api.takeKeys(), own.stderr.String())

		rotated := newRealKey()
		require.NoError(t, os.Rename(writeFile(t, file+".new", rotated), file))
		eventually(t, "the rotated token", func() bool {
			c.succeeds(sendKey("TOKEN", "git.test"))
			return assert.ObjectsAreEqual([]string{rotated}, api.takeKeys())
		})

		placeholder := h.assertKeysAreOutside(c.succeeds)
		assert.Equal(t, placeholder+"\n", c.succeeds(`[ "$BOTH" = "$KEY,$TOKEN" ] && echo $KEY`))
		assert.Equal(t, []string{"KEY"}, c.awaitHTTPRecord("allowed GET api.test/ 200").Secrets)
		assert.NotContains(t, h.operate("network", "show", "--json", c.ID()), keyMarker)
	})
}

func TestSecretsOfAPodsLaterContainersHaveTheirOwnValues(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	onEachBackendIn(t, "k8s.io", api.profile(secretTable("KEY", "", "api.test")), func(t *testing.T, h *host) {
		ns, _ := api.inet.newConnectedNetns(t)
		pause := h.startPod(ns.spec())
		first, second := newRealKey(), newRealKey()

		app := h.startIdle(inPod(pause), withKeySender(t, "KEY="+first+"\n"))
		sidecar := h.run(sendKey("KEY", "api.test")+"; echo $KEY", inPod(pause), withKeySender(t, "KEY="+second))
		app.succeeds(sendKey("KEY", "api.test"))
		assert.Equal(t, []string{second, first}, api.takeKeys(), sidecar.stderr)

		placeholder := h.assertKeysAreOutside(app.succeeds)
		assert.NotContains(t, sidecar.stdout, placeholder)
		assert.Equal(t, placeholder+"\n", h.run("echo $KEY", inPod(pause), oci.WithEnv([]string{"KEY=" + first})).stdout)
	})
}

func TestSecretsAndHTTPRulesAreReloaded(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	// Each table names both hosts for the whole test, so that TLS is terminated for both and the client trusts both.
	rules := func(allow string) string { return httpTable("api.test", allow) + httpTable("git.test", allow) }
	before := secretTable("KEY", "", "api.test") + rules("allow = ['GET /**']")

	for name, mode := range map[string]string{"enforce": "", "audit": "mode = 'audit'"} {
		t.Run(name, func(t *testing.T) {
			onEachBackend(t, api.profile(mode, before), func(t *testing.T, h *host) {
				key := newRealKey()
				c := api.startKeySender(h, "KEY="+key)
				sendToBoth := "echo $KEY; " + sendKey("KEY", "api.test") + "; " + sendKey("KEY", "git.test")
				placeholder, _, _ := strings.Cut(c.succeeds(sendToBoth), "\n")
				assert.Equal(t, []string{key, placeholder}, api.takeKeys())

				// A paused sandbox takes a change too.
				moved := secretTable("KEY", "", "git.test") + rules("allow = ['GET /']")
				h.editPolicy(before, moved)
				require.NoError(t, c.task.Pause(h.ctx))
				h.operate("policy", "reload", c.ID())
				require.NoError(t, c.task.Resume(h.ctx))
				c.succeeds(sendToBoth)
				assert.Equal(t, []string{placeholder, key}, api.takeKeys())

				c.exec("/test/goclient http https://api.test/other")
				if mode == "" {
					c.awaitHTTPRecord("blocked GET api.test/other 403")
				} else {
					c.awaitHTTPRecord("would-block GET api.test/other 200")
				}
				api.take()

				h.editPolicy(moved, rules("allow = ['GET /']"))
				h.operate("policy", "reload", c.ID())
				c.succeeds(sendToBoth)
				assert.Equal(t, []string{placeholder, placeholder}, api.takeKeys())
			})
		})
	}
}

func TestSecretsAreKeptFromAWasmModule(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := wasmHost(t, sharedDaemon(t), "default")
	h.withProfile("wasm", "network.egress = 'public'\n"+secretTable("KEY", "", "api.test"))

	got := h.run("", moduleArgs("env=KEY"), oci.WithEnv([]string{"KEY=" + newRealKey()}))
	assert.Regexp(t, "^"+keyPrefix+"[A-Za-z0-9]+\n$", got.stdout, got.stderr)
}

// secretThroughClient is the story of nerdctl and Docker.
func secretThroughClient(t *testing.T, cli *client) {
	api := newFakeInternet(t).api
	cli.withProfile(cli.backend, api.profile(secretTable("KEY", "", "api.test"))).installPolicy()
	// The key comes from the caller's environment, all of which nerdctl also copies into its hooks.
	key, execsKey := newRealKey(), newRealKey()
	t.Setenv("KEY", key)

	name := cli.detach(sendKey("KEY", "api.test")+"; "+stoppable, "-e", "KEY", "-v", copyOfGoClient(t)+":/test:ro")
	inside := func(script string) string { return cli.do("exec", name, "sh", "-c", script) }
	inside(sendKey("KEY", "api.test"))
	cli.do("exec", "-e", "KEY="+execsKey, name, "sh", "-c", sendKey("KEY", "api.test"))
	assert.Equal(t, []string{key, key, execsKey}, api.takeKeys())
	cli.assertKeysAreOutside(inside)
}

// secretThroughKubernetes is the story of a Secret, whose value ends in a newline as that of echo does.
func secretThroughKubernetes(t *testing.T, cli *client) {
	api := newFakeInternet(t).api
	const policy = "/etc/bulkhead/policy.toml"
	defer writeFile(t, policy, readFile(policy))
	cli.withProfile(cli.backend, api.profile(secretTable("KEY", "", "api.test")))
	writeFile(t, policy, readFile(cli.policy))

	name, key := newID(), newRealKey()
	cli.apply(fmt.Sprintf(`{apiVersion: v1, kind: Secret, metadata: {name: %s}, stringData: {key: "%s\n"}}`, name, key))
	pod := cli.pod("", `volumes: [{name: test, hostPath: {path: `+copyOfGoClient(t)+`}}],
		containers: [{name: app, volumeMounts: [{name: test, mountPath: /test, readOnly: true}],
			env: [{name: KEY, valueFrom: {secretKeyRef: {name: `+name+`, key: key}}}, {name: HEADER, value: "Bearer $(KEY)"}],
			args: ["$(KEY)"], `+shellContainer(sendKey("KEY", "api.test")+"; "+stoppable)+`}]`)
	cli.awaitStatus(pod, "phase", "Running")
	cli.awaitLog(pod, "ready")

	inside := func(script string) string { return cli.do("exec", pod, "--", "sh", "-c", script) }
	inside(sendKey("KEY", "api.test"))
	assert.Equal(t, []string{key, key}, api.takeKeys())
	placeholder := cli.assertKeysAreOutside(inside)
	assert.Equal(t, "Bearer "+placeholder+"\n", inside("echo $HEADER"))
}
