package integration

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// bearerStep gives toolComponent's next request the key in API_KEY.
const bearerStep = "header=authorization:Bearer $API_KEY"

// startComponent starts toolComponent in a network namespace that leads to the fake internet.
func (inet *fakeInternet) startComponent(h *host, opts ...oci.SpecOpts) *container {
	h.Helper()
	ns, _ := inet.newConnectedNetns(h)
	resolvConf := bind(writeFile(h, h.TempDir()+"/resolv.conf", "nameserver "+resolverAddress+"\n"), "/etc/resolv.conf", "ro")
	return h.newContainer(newID(), "", ns.spec(), resolvConf, oci.Compose(opts...)).start(nil)
}

// lines returns the lines that a workload printed, which must have succeeded.
func (r result) lines(t testing.TB) []string {
	t.Helper()
	require.Zero(t, r.code, r.stderr)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(r.stderr)
		}
	})
	return strings.Split(strings.TrimSuffix(r.stdout, "\n"), "\n")
}

// componentStory is what a component is for: it reads a directory that it was granted, and calls an API with a key.
type componentStory struct {
	api *apiServers
	// dir is to be mounted at /in.
	dir, profile string
}

func newComponentStory(t *testing.T) componentStory {
	api := newFakeInternet(t).api
	dir := t.TempDir()
	writeFile(t, dir+"/file", "granted")
	secret := secretTable("API_KEY", writeFile(t, t.TempDir()+"/key", serviceKey), "api.test")
	rules := httpTable("api.test", `allow = ["GET /echo"]`)
	return componentStory{api, dir, api.profileAllowing([]string{"api.test:443"}, secret, rules)}
}

func (componentStory) steps() []string {
	return []string{
		"read=/in/file", "env=API_KEY", bearerStep, "fetch=https://api.test/echo",
		bearerStep, "fetch=https://plain.test/", "environ", bearerStep, "fetch=https://api.test/admin",
	}
}

func (story componentStory) verify(t *testing.T, got result) {
	t.Helper()
	lines := got.lines(t)
	require.GreaterOrEqual(t, len(lines), 6, got.stdout)
	placeholder := lines[1]
	assert.Len(t, placeholder, len(serviceKey))
	assert.Equal(t, []string{"granted", placeholder, "200 Bearer " + placeholder, "failed"}, lines[:4])
	assert.Contains(t, lines[4], "API_KEY="+placeholder)
	assert.Regexp(t, `^403 .*http\.allow`, lines[5])
	assert.NotContains(t, got.stdout+got.stderr, serviceKey)

	request := story.api.takeOne(t)
	assert.Equal(t, []string{"GET api.test/echo", "Bearer " + serviceKey}, []string{request.String(), request.authorization})
}

func TestComponentCallsAnAPIWithASecretThatItNeverSees(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	story := newComponentStory(t)
	h := componentHost(t, sharedDaemon(t), "default", story.profile)
	c := story.api.inet.startComponent(h, moduleArgs(story.steps()...), bind(story.dir, "/in", "ro"))
	story.verify(t, c.finish())

	admitted := h.auditRecords(c.ID())[0]
	assert.Equal(t, []string{"component", "allowlist"}, []string{admitted.Backend, admitted.Egress})
	assert.Equal(t, []string{"API_KEY"}, c.awaitHTTPRecord("allowed GET api.test/echo 200").Secrets)
	c.awaitHTTPRecord("blocked GET api.test/admin 403")
	assert.Contains(t, h.egressAttempts(c.ID()), "blocked dns plain.test [plain.test:443]")
	assert.NotContains(t, readFile(h.auditLog), serviceKey)
}

func TestComponentSpeaksHTTPThroughTheGateway(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inet := newFakeInternet(t)
	api := inet.api
	const large = 8 * mib
	const oddTarget = "/a%2Fb/%7Ec;d?q=x%20y;z&r={|}"
	api.mux.HandleFunc("GET /large", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, large)) })
	api.mux.HandleFunc("PUT /count", func(w http.ResponseWriter, r *http.Request) {
		size, _ := io.Copy(io.Discard, r.Body)
		_, _ = fmt.Fprint(w, size)
	})
	api.mux.HandleFunc("GET /moved", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(http.StatusFound)
	})
	api.mux.HandleFunc("GET /cut", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "half")
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	})
	printed := make(chan struct{})
	api.mux.HandleFunc("GET /events", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "first\n")
		_ = http.NewResponseController(w).Flush()
		select {
		case <-printed:
			_, _ = io.WriteString(w, "second\n")
		case <-r.Context().Done():
		}
	})
	h := componentHost(t, sharedDaemon(t), "default", api.profile(secretTable("API_KEY", "", "api.test", "http1.api.test")))
	start := func(t *testing.T, steps ...string) *container {
		api.take()
		view := *h
		view.TB = t
		return inet.startComponent(&view, withServiceKey, api.withRootAt(t, debianBundle), moduleArgs(steps...))
	}

	// The gateway terminates TLS for the first two, and passes it on for the third.
	for _, base := range []string{"https://api.test", "https://http1.api.test", "https://plain.test:8443", "http://plain.test"} {
		t.Run(base, func(t *testing.T) {
			c := start(t,
				"fetch="+base+oddTarget,
				"method=POST", "body=sent", "header=x-api-key:own", "fetch="+base+"/echo",
				"method=PUT", fmt.Sprint("fill=", mib), "fetch="+base+"/count",
				"download="+base+"/large",
				"fetch="+base+"/moved",
				"fetch="+base+"/cut",
				"stream="+base+"/events")
			c.awaitOutput("first\n")
			printed <- struct{}{}
			assert.Equal(t, []string{
				"200 ok",
				"200 own", "sent",
				fmt.Sprint("200 ", mib),
				fmt.Sprintf("200 %d %x", large, sha256.Sum256(make([]byte, large))),
				"302 ",
				"failed",
				"200", "first", "second",
			}, c.finish().lines(t))
			_, name, _ := strings.Cut(base, "://")
			assert.Equal(t, "GET "+name+oddTarget, api.takeLines()[0])
		})
	}

	t.Run("a target arrives as it was written", func(t *testing.T) {
		var steps, want []string
		for _, target := range []string{"/a%2Fb|c", "/{a}", "//a/../b/.", "/a?", "/?a?b", "/%C3%B6"} {
			steps = append(steps, "fetch=http://plain.test"+target)
			want = append(want, "GET plain.test"+target)
		}
		start(t, steps...).finish().lines(t)
		assert.Equal(t, want, api.takeLines())
	})

	t.Run("a target that is too long is not sent", func(t *testing.T) {
		fetch := func(size int) string { return "fetch=http://plain.test/" + strings.Repeat("a", size) }
		got := start(t, fetch(30<<10), fetch(40<<10))
		assert.Equal(t, []string{"200 ok", "failed"}, got.finish().lines(t))
		assert.Len(t, api.take(), 1)
	})

	t.Run("the secret goes only to its hosts, and only over TLS", func(t *testing.T) {
		got := start(t, "env=API_KEY",
			bearerStep, "fetch=https://plain.test/", bearerStep, "fetch=http://api.test/").finish().lines(t)
		requests := api.take()
		require.Len(t, requests, 2)
		assert.NotEqual(t, serviceKey, got[0])
		for _, request := range requests {
			assert.Equal(t, "Bearer "+got[0], request.authorization)
		}
	})
}

func TestComponentsConnectTimeoutHoldsForTheServer(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	const silentAddress = "192.0.2.99"
	inet := newFakeInternet(t)
	netns{t, inet.path}.run("ip route add blackhole " + silentAddress)
	h := componentHost(t, sharedDaemon(t), "default", inet.api.profileAllowing([]string{silentAddress + ":80", "plain.test:80"}))
	got := inet.startComponent(h, moduleArgs(
		"connect-timeout=200", "fetch=http://"+silentAddress+"/", "connect-timeout=60000", "fetch=http://plain.test/",
	)).finish()
	assert.Equal(t, []string{"failed", "200 ok"}, got.lines(t))
	assert.Contains(t, got.stderr, "dial tcp "+silentAddress+":80: i/o timeout")
}

func TestComponentVerifiesTheServersThatItReachesDirectly(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inet := newFakeInternet(t)
	api := inet.api
	h := componentHost(t, sharedDaemon(t), "default", api.profile())
	fetches := moduleArgs("fetch=https://plain.test/",
		"fetch=https://expired.api.test/", "fetch=https://misnamed.api.test/", "fetch=https://untrusted.api.test/")
	fetchWith := func(opts ...oci.SpecOpts) []string {
		return inet.startComponent(h, fetches, oci.Compose(opts...)).finish().lines(t)
	}
	onlyTheGoodOne := []string{"200 ok", "failed", "failed", "failed"}

	assert.Equal(t, []string{"failed", "failed", "failed", "failed"}, fetchWith(), "nothing names the CA")
	assert.Equal(t, onlyTheGoodOne, fetchWith(api.withRootAt(t, debianBundle)), "the image has the CA")
	assert.Equal(t, onlyTheGoodOne, fetchWith(api.withRootAt(t, "/ca.pem"), oci.WithEnv([]string{"SSL_CERT_FILE=/ca.pem"})))
	api.becomeTheInternet(t)
	assert.Equal(t, onlyTheGoodOne, fetchWith(), "an image with no roots gets the host's")
	assert.Equal(t, []string{"GET plain.test/", "GET plain.test/", "GET plain.test/"}, api.takeLines())
}

func TestComponentHasNoNetworkWithoutAnAllowList(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inet := newFakeInternet(t)
	h := componentHost(t, sharedDaemon(t), "default", "")
	steps := moduleArgs("fetch=http://site.test/", "fetch=http://"+listedAddress+"/")
	for _, mode := range []string{"open", "public", "none"} {
		c := inet.startComponent(h.withProfile("component", egressProfile(mode)), steps)
		assert.Equal(t, []string{"failed", "failed"}, c.finish().lines(t), mode)
		assert.Equal(t, "none", h.auditRecords(c.ID())[0].Egress, mode)
	}
	assert.Empty(t, inet.queried.take())
	assert.Empty(t, inet.requested.take())

	c := inet.startComponent(h.withProfile("component", egressProfile("allowlist")), steps)
	assert.Equal(t, []string{"200 served", "200 served"}, c.finish().lines(t))
}
