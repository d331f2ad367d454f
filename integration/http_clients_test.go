package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/integration/standin"
)

const pythonIsSlow = "Python's SDKs take many minutes to load there"

// placeholder returns what the workload finds in a variable, which must not be the real value.
func (c *container) placeholder(env, value string) string {
	c.host.Helper()
	found := strings.TrimSpace(c.succeeds("printenv " + env))
	require.NotEmpty(c.host, found)
	require.NotEqual(c.host, value, found)
	return found
}

// startPythonSandbox starts a sandbox that has Python 3.13, and the scripts of testdata in /scripts.
func (api *apiServers) startPythonSandbox(h *host, opts ...oci.SpecOpts) *container {
	h.Helper()
	return api.startSandbox(h, withPython(h), bind(must(filepath.Abs("testdata")), "/scripts", "ro"), oci.Compose(opts...))
}

func TestHTTPModelSDKsStreamWithKeysThatTheyNeverHold(t *testing.T) {
	notUnderEmulation(t, pythonIsSlow)
	builtInBackendsOnly(t)
	needPython(t)
	api := newFakeInternet(t).api
	reply := []string{"one", "two", "three"}
	next := make(chan struct{})
	api.mux.HandleFunc("POST api.anthropic.com/v1/messages",
		standin.Model{Key: anthropicKey, Reply: reply, Next: next}.ServeAnthropic)
	api.mux.HandleFunc("POST api.openai.com/v1/chat/completions",
		standin.Model{Key: openAIKey, Reply: reply, Next: next}.ServeOpenAI)
	profile := api.profile(
		secretTable("ANTHROPIC_API_KEY", "", "api.anthropic.com:443"),
		secretTable("OPENAI_API_KEY", "", "api.openai.com:443"))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		keys := oci.WithEnv([]string{"ANTHROPIC_API_KEY=" + anthropicKey, "OPENAI_API_KEY=" + openAIKey})
		c := api.startPythonSandbox(h, keys)
		for _, sdk := range []struct{ name, env, key, endpoint string }{
			{"anthropic", "ANTHROPIC_API_KEY", anthropicKey, "api.anthropic.com/v1/messages"},
			{"openai", "OPENAI_API_KEY", openAIKey, "api.openai.com/v1/chat/completions"},
		} {
			c.subtest(t, sdk.name, func(t *testing.T, c *container) {
				assert.Len(t, c.placeholder(sdk.env, sdk.key), len(sdk.key))

				// The server sends each part only after the client has printed the one before.
				client := c.startExec(python+" /scripts/stream_"+sdk.name+".py", nil, nil)
				for _, text := range reply {
					client.awaitOutputWithoutErrors(text)
					next <- struct{}{}
				}
				assert.Equal(t, result{stdout: "one\ntwo\nthree\n"}, client.finish())
				assert.Equal(t, []string{sdk.env}, c.awaitHTTPRecord("allowed POST "+sdk.endpoint+" 200").Secrets)
			})
		}
	})
}

// awaitOutputWithoutErrors is like awaitOutput, but fails as soon as the process writes to its stderr.
func (p *process) awaitOutputWithoutErrors(text string) {
	p.host.Helper()
	eventually(p.host, "the output "+text, func() bool {
		require.Empty(p.host, p.stderr.String())
		return strings.Contains(p.stdout.String(), text)
	})
}

// These let git fetch from git.test with the token in GIT_TOKEN, and not push.
var (
	fetchOnlyTables = secretTable("GIT_TOKEN", "", "git.test:443") +
		httpTable("git.test:443", `allow = ["GET /acme/*/info/refs", "POST /acme/*/git-upload-pack"]`)
	cloneWithToken = `git clone -q "https://agent:$GIT_TOKEN@git.test/acme/app.git" /tmp/app && cd /tmp/app && `
)

func TestHTTPGitClonesWithATokenThatItNeverHoldsAndCannotPush(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	repository := api.serveGit("git.test")

	onEachBackend(t, api.profile(fetchOnlyTables), func(t *testing.T, h *host) {
		c := api.startSandbox(h, oci.WithEnv([]string{"GIT_TOKEN=" + gitToken}))
		assert.Equal(t, "first\n", c.succeeds(cloneWithToken+"git log --max-parents=0 --format=%s"))
		assert.Contains(t, c.succeeds("cat /tmp/app/.git/config"), c.placeholder("GIT_TOKEN", gitToken))
		record := c.awaitHTTPRecord("allowed POST git.test/acme/app.git/git-upload-pack 200")
		assert.Equal(t, []string{"GIT_TOKEN"}, record.Secrets)

		shell(t, "cd "+repository+"; "+gitCommit+h.backend)
		assert.Equal(t, h.backend+"\n", c.succeeds("cd /tmp/app && git pull -q && git log -1 --format=%s"))

		api.take()
		pushed := c.isBlocked("cd /tmp/app && " + gitCommit + "stolen && git push origin HEAD:stolen")
		assert.Contains(t, pushed.stderr, "403")
		assert.Equal(t, "http.allow", c.awaitHTTPRecord("blocked POST git.test/acme/app.git/git-receive-pack 403").Rule)
		for _, request := range api.take() {
			assert.Equal(t, "GET", request.method, request)
		}
		assert.Equal(t, "* main\n", shell(t, "git -C "+repository+" branch"))
	})
}

func TestHTTPPackageManagersInstallFromARuledRegistry(t *testing.T) {
	slowUnderEmulation(t)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	api.serveRegistry(t)
	profile := api.profile(secretTable("REGISTRY_TOKEN", "", "registry.test:443"),
		httpTable("registry.test:443", `allow = ["GET /npm/@acme/*", "GET /simple/tool/**"]`))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startSandbox(h, oci.WithEnv([]string{"REGISTRY_TOKEN=" + serviceKey}))
		c.subtest(t, "pip", workingCase{name: "pip", stdout: "tool-1.0.dist-info\n",
			command: `python3 -m pip install -q --no-cache-dir --disable-pip-version-check --retries 0 --timeout 60 \
				--target /tmp/pip -i "https://agent:$REGISTRY_TOKEN@registry.test/simple" tool && ls /tmp/pip`}.run)
		c.subtest(t, "npm", func(t *testing.T, c *container) {
			api.take()
			workingCase{name: "npm", heavy: "npm", stdout: "installed\n", command: `mkdir /tmp/app && cd /tmp/app &&
				echo @acme:registry=https://registry.test/npm/ >.npmrc &&
				echo '//registry.test/npm/:_authToken=${REGISTRY_TOKEN}' >>.npmrc &&
				npm install --no-audit --no-update-notifier --fetch-retries 0 @acme/tool >&2 &&
				cat node_modules/@acme/tool/README`}.run(t, c)
			assert.Contains(t, strings.ToLower(fmt.Sprint(api.takeLines())), "get registry.test/npm/@acme%2ftool",
				"the server gets the encoded slash as npm sent it")
		})
	})
}

func TestHTTPOtherProtocolsPassWithASecret(t *testing.T) {
	notUnderEmulation(t, pythonIsSlow)
	builtInBackendsOnly(t)
	api := newFakeInternet(t).api
	calls := api.servePythonServers(t)
	grpcTarget := api.serveGRPC()
	profile := api.profile(secretTable("API_KEY", "", "api.test", "mcp.test:443"),
		httpTable("mcp.test:443", `mcp_tools = ["search_*", "get_issue"]`))

	onEachBackend(t, profile, func(t *testing.T, h *host) {
		c := api.startPythonSandbox(h, oci.WithEnv([]string{"API_KEY=" + serviceKey}))
		// The servers send the key back, and the client must find the placeholder there.
		fill := strings.NewReplacer("$KEY", "Bearer "+c.placeholder("API_KEY", serviceKey)).Replace

		for _, mode := range []string{"json", "sse"} {
			c.subtest(t, "MCP with responses in "+mode, func(t *testing.T, c *container) {
				writeFile(t, calls, "")
				const session = "get_issue search_issues\ncalled search_issues\n" +
					"error: .*http.mcp_tools.*delete_issue.*\ncalled get_issue\n"
				assert.Regexp(t, "^"+session+session+"$", c.succeeds(python+" /scripts/use_mcp.py https://mcp.test/"+mode))
				assert.Equal(t, strings.Repeat("search_issues\nget_issue\n", 2), readFile(calls))

				blocked := c.awaitHTTPRecord("blocked POST mcp.test/" + mode)
				assert.Equal(t, "http.mcp_tools", blocked.Rule)
				assert.Equal(t, []string{"delete_issue"}, blocked.Tools)
			})
		}
		c.subtest(t, "gRPC", func(t *testing.T, c *container) {
			want := "unary for $KEY\n" + strings.Repeat("z", 60) + " for $KEY\nNOT_FOUND nothing for $KEY\n" +
				"first for $KEY\nsecond for $KEY\n[] OK\n"
			assert.Equal(t, fill(want), c.succeeds(python+" /scripts/use_grpc.py "+grpcTarget))
		})
		c.subtest(t, "a WebSocket", func(t *testing.T, c *container) {
			assert.Equal(t, fill("first for $KEY\nin fragments for $KEY\nTrue True\n1000\n"),
				c.succeeds(python+" /scripts/use_websocket.py wss://api.test/websocket"))
		})
	})
}
