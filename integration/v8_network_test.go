package integration

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestV8HasNoNetworkWithoutAnAllowList(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inet := newFakeInternet(t)
	canary := inet.watchPort(allowedTarget)
	h := v8Host(t, "")
	for _, mode := range []string{"open", "public", "none"} {
		h.withProfile("v8", "network.egress = '"+mode+"'")
		c := h.runScriptSteps([]scriptStep{
			{"fetch=http://site.test/", denoRefuses},
			{"https=https://api.test/", scriptFails},
			{"tcp=" + listedAddress + ",4444", denoRefuses},
			{"lookup=site.test", denoRefuses},
			{"listen=8080", denoRefuses},
		}, inet.connect(t))
		assert.Equal(t, "none", h.auditRecords(c.ID())[0].Egress, mode)
	}
	assert.Empty(t, canary.take())
	assert.Empty(t, inet.queried.take())

	h.withProfile("v8", allowing(allowedTarget))
	h.runScriptSteps([]scriptStep{{"tcp=" + listedAddress + ",4444", "ok"}}, inet.connect(t))
	eventually(t, "the allowed connection", func() bool { return len(canary.take()) > 0 })
}

func TestV8FetchesWhatIsAllowedWithASecretThatItNeverHolds(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	inet := newFakeInternet(t)
	api := inet.api
	h := v8Host(t, api.profileAllowing([]string{"api.test:443", "site.test:80"},
		secretTable("API_KEY", "", "api.test:443"), httpTable("api.test:443", `allow = ["GET /echo", "GET /issues/*"]`)))
	key := newRealKey()
	const placeholder = keyPrefix + "[A-Za-z0-9]+"

	steps := []scriptStep{
		{"env=API_KEY", placeholder},
		{"fetch=https://api.test/issues/1", "200 ok"},
		{"https=https://api.test/issues/2", "200 ok"},
		{"worker=fetch=https://api.test/issues/3", "200 ok"},
		// The server sends the key back.
		{"fetch=https://api.test/echo", "200 Bearer " + placeholder},
		{"fetch=http://site.test/", "200 served"},
		{"lookup=site.test", siteAddress},

		{"fetch=https://api.test/issues/1,DELETE", "403 .*http.allow.*"},
		{"https=https://api.test/admin", "403 .*http.allow.*"},
		{"fetch=http://other.test/", scriptFails},
		{"https=https://git.test/", scriptFails},
		{"tcp=" + otherAddress + ",7", scriptFails},
		{"idle", "ready"},
	}
	c := h.newContainer(newID(), "", scriptArgs(stepArgs(steps)...), inet.connect(t),
		oci.WithEnv([]string{"API_KEY=" + key})).start(nil)
	c.awaitOutput("\nready\n")
	checkScriptSteps(t, steps, result{stdout: c.stdout.String()})

	var arrived []string
	for _, request := range api.take() {
		arrived = append(arrived, request.String())
		assert.Equal(t, "Bearer "+key, request.authorization)
	}
	assert.Equal(t, []string{"GET api.test/issues/1", "GET api.test/issues/2", "GET api.test/issues/3", "GET api.test/echo"},
		arrived)
	assert.Equal(t, []string{"site.test"}, inet.requested.take())

	// As a control, each search must find the placeholder.
	held, _, _ := strings.Cut(c.stdout.String(), "\n")
	assert.NotEmpty(t, h.searchMemory(held))
	assert.NotEmpty(t, h.searchHostFiles(held))
	assert.Empty(t, h.searchMemory(keyMarker))
	assert.Empty(t, h.searchHostFiles(keyMarker))

	assert.Equal(t, "allowlist", h.auditRecords(c.ID())[0].Egress)
	assert.Equal(t, []string{"API_KEY"}, c.awaitHTTPRecord("allowed GET api.test/issues/2 200").Secrets)
	assert.Equal(t, "http.allow", c.awaitHTTPRecord("blocked DELETE api.test/issues/1 403").Rule)
	c.awaitEgressRecord("blocked", "other.test")

	require.NoError(t, syscall.Kill(c.gatewayPid(), syscall.SIGKILL))
	assert.Equal(t, 137, c.finish().code, "a script does not outlive its gateway")
}

func TestV8ScriptIsMonitored(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil {
		t.Skip("this kernel has no BTF, without which a script's connections and writes cannot be monitored")
	}
	inet := newFakeInternet(t)
	h := v8Host(t, allowing(listedAddress)+"monitor = { events = ['exec', 'connect', 'write'], paths = ['/out'] }")
	c := h.runScriptSteps([]scriptStep{
		{"write=/elsewhere", "ok"},
		{"write=/out/new", "ok"},
		{"fetch=http://" + listedAddress + "/", "200 served"},
	}, inet.connect(t), bind(t.TempDir(), "/out"))

	var events []string
	for _, r := range h.auditEvents(c.ID(), "exec", "connect", "write") {
		events = append(events, r.Event+" "+map[string]string{"exec": r.Program, "write": r.Path, "connect": r.Address}[r.Event])
	}
	assert.Equal(t, []string{"exec " + scriptPath, "write /out/new", "connect " + listedAddress}, events)
}

func TestV8ListensOnALowPortIfItsSysctlAllowsThat(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := v8Host(t, allowing(allowedTarget))
	asUser := oci.WithUIDGID(1000, 1000)
	h.runScriptSteps([]scriptStep{{"listen=80", scriptFails}}, asUser)
	h.runScriptSteps([]scriptStep{{"listen=80", "ok"}}, asUser, editSpec(func(s *specs.Spec) {
		s.Linux.Sysctl = map[string]string{"net.ipv4.ip_unprivileged_port_start": "0", "kernel.shmmax": "1024"}
	}))
	assert.Equal(t, "1024\n", readFile("/proc/sys/net/ipv4/ip_unprivileged_port_start"), "the host's is unchanged")
}
